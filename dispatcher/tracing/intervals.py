"""Interval arithmetic: where an operation's exact value and any float32 result of it must lie.

An end that is NaN means that nothing is known. The errors are those that arch/elementary.h states.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dispatcher.tracing import numeric
from dispatcher.tracing.graph import Node

ROUNDOFF = 2.0**-24 * (1 + 2.0**-10)
"""Of one float32 operation, with room for the rounding of these float64 sums and of the reference."""
_APPROXIMATE = 2.0**-22 + ROUNDOFF
_SMALLEST_NORMAL = 2.0**-126
_SMALLEST = 2.0**-149
FLOAT_MAX = float(np.finfo(np.float32).max)
_INT64 = np.iinfo(np.int64)


class Interval(NamedTuple):
    low: Any
    high: Any

    @classmethod
    def point(cls, value: Any) -> Interval:
        return cls(value, value)

    @property
    def is_point(self) -> bool:
        """Whether it is one value throughout. Only then does NaN stand for itself."""
        return self.low is self.high

    @property
    def ends(self) -> tuple[Any, ...]:
        return (self.low,) if self.is_point else (self.low, self.high)

    def radius(self, value: Any) -> Any:
        """How far it reaches from `value`. A value outside does not widen it."""
        centre = np.clip(value, self.low, self.high)
        reach = (np.where(end == centre, 0.0, np.abs(end - centre)) for end in self)
        radius = np.maximum(*reach)
        return np.where(np.isnan(radius), np.inf, radius)


def hull(values: Iterable[Any]) -> Interval:
    listed = list(values)
    return Interval(reduce(np.minimum, listed), reduce(np.maximum, listed))


def _float32(value: Any) -> Any:
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float32).astype(np.float64)


def nearest(x: Interval) -> Interval:
    """Rounded to float32, which keeps the order."""
    ends = [_float32(end) for end in x.ends]
    return Interval.point(ends[0]) if x.is_point or np.array_equal(*ends) else Interval(*ends)


def with_nearest(x: Interval) -> Interval:
    """Numbers, and the float32 that stand for them."""
    near = nearest(x)
    return x if x.is_point and np.array_equal(x.low, near.low) else hull([*x.ends, *near.ends])


def _widened(x: Interval, relative: Any) -> Interval:
    return Interval(x.low * (1 - np.copysign(relative, x.low)), x.high * (1 + np.copysign(relative, x.high)))


def rounded(x: Interval, relative: Any = ROUNDOFF) -> Interval:
    """Widened by a relative error, by underflow and by overflow. Zero keeps its side."""
    low, high = _widened(x, relative)
    if np.any(tiny := np.abs(low) < _SMALLEST_NORMAL):
        low = np.where(tiny, np.floor(low / _SMALLEST) * _SMALLEST, low)
    if np.any(tiny := np.abs(high) < _SMALLEST_NORMAL):
        high = np.where(tiny, np.ceil(high / _SMALLEST) * _SMALLEST, high)
    return Interval(np.where(low < -FLOAT_MAX, -np.inf, low), np.where(high > FLOAT_MAX, np.inf, high))


def magnitude(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0.0), np.maximum(-x.low, x.high))


def _unknown(where: Any, x: Interval) -> Interval:
    return Interval(*(np.where(where, np.nan, end) for end in x)) if np.any(where) else x


def _product(a: Interval, b: Interval) -> Interval:
    if a is b:
        return Interval(*map(np.square, magnitude(a)))
    return hull(x * y for x in a.ends for y in b.ends)


def _quotient(a: Interval, b: Interval) -> Interval:
    pole = (b.low <= 0) & (b.high >= 0) & (not b.is_point)
    return _unknown(pole, hull(x / y for x in a.ends for y in b.ends))


def _power(a: Interval, b: Interval) -> Interval:
    """On each side of zero it is monotonic in each operand. A negative base needs a whole exponent."""
    bases = a.ends if a.is_point else (*a, np.clip(0.0, *a))
    pole = (a.low < 0) & (a.high >= 0) & (b.low < 0)
    exact = _unknown(pole | (a.low < 0) & (b.low != b.high), hull(x**y for x in bases for y in b.ends))
    return _widened(exact, 2.0**-40)


def _exp(x: Interval) -> Interval:
    # The product with log2(e) has two roundings, the constant's included.
    near = rounded(Interval(*map(np.exp, rounded(x, 2 * ROUNDOFF))), _APPROXIMATE)
    zero = (x.low == 0) & (x.high == 0)
    return Interval(*(np.where(zero, 1.0, end) for end in near))


def _fast_exp(x: Interval) -> Interval:
    low, high = _exp(x)
    return Interval(np.where(low < _SMALLEST_NORMAL, 0.0, low), high)


def _log(x: Interval) -> Interval:
    low, high = map(np.log, x)
    # The absolute error ends within 1/16 of 1, where the logarithm is below 1/17.
    below, above = (_APPROXIMATE * np.minimum(17 * np.abs(end), 1) for end in (low, high))
    return rounded(Interval(low - below, high + above), _APPROXIMATE + 3 * ROUNDOFF)


def _less(a: Interval, b: Interval) -> Interval:
    return Interval(a.high < b.low, ~(a.low >= b.high))


def _less_or_equal(a: Interval, b: Interval) -> Interval:
    return Interval(a.high <= b.low, ~(a.low > b.high))


def _equal(a: Interval, b: Interval) -> Interval:
    return Interval((a.low == b.high) & (a.high == b.low), ~((a.low > b.high) | (a.high < b.low)))


def select(condition: Interval, a: Interval, b: Interval) -> Interval:
    chosen = [Interval(*(np.where(end, x, y) for x, y in zip(a, b, strict=True))) for end in condition.ends]
    return Interval(np.minimum(chosen[0].low, chosen[-1].low), np.maximum(chosen[0].high, chosen[-1].high))


def _increasing(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *args: Interval(*map(function, *args))


# Exact, and then rounded to nearest.
_ROUNDED_ONCE: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "mul": _product,
    "div": _quotient,
    "sqrt": _increasing(np.sqrt),
    "pow": _power,
}
_APPROXIMATED: dict[str, Callable[..., Interval]] = {
    "fusable_mul": lambda a, b: rounded(_product(a, b)),
    "exp": _exp,
    "fast_exp": _fast_exp,
    "log": _log,
    "rsqrt": lambda x: rounded(Interval(1 / np.sqrt(x.high), 1 / np.sqrt(x.low)), _APPROXIMATE),
    "tanh": lambda x: rounded(Interval(*map(np.tanh, x)), 2.0**-18),
}
_EXACT: dict[str, Callable[..., Interval]] = {
    "neg": lambda x: Interval(-x.high, -x.low),
    "abs": magnitude,
    "max": _increasing(np.maximum),
    "min": _increasing(np.minimum),
    "convert": _increasing(lambda x: np.asarray(x, np.int64)),
    "where": select,
    "lt": _less,
    "le": _less_or_equal,
    "eq": _equal,
    "and": _increasing(operator.and_),
    "or": _increasing(operator.or_),
    "xor": lambda a, b: hull(x ^ y for x in a.ends for y in b.ends),
    "not": lambda x: Interval(~x.high, ~x.low),
}


def _integer(op: str, args: list[Interval]) -> Interval:
    """Integers are exact, unless a comparison of floats that may go either way chose them."""
    value = numeric.apply(op, *(arg.low for arg in args))
    doubt = reduce(operator.or_, (arg.low != arg.high for arg in args))
    return Interval(np.where(doubt, _INT64.min, value), np.where(doubt, _INT64.max, value))


def _load(node: Node, args: list[Interval]) -> Interval:
    """Likewise with its indices."""
    value = numeric.step(node, [arg.low for arg in args])
    doubt = reduce(operator.or_, (arg.low != arg.high for arg in args[1:]))
    ends = {"int": (_INT64.min, _INT64.max), "bool": (False, True), "float": (np.nan, np.nan)}[node.kind]
    return Interval(*(np.where(doubt, end, value) for end in ends))


def step(node: Node, args: list[Interval], single: bool = False) -> Interval:
    """The interval of a constant or of an element-wise operation.

    With `single`, it holds only the result of float32 arithmetic, and not the exact value too.
    """
    op, known = node.op, all(arg.is_point for arg in args)
    if op in _APPROXIMATED:
        return _APPROXIMATED[op](*args)
    if node.kind == "float" and op in ("constant", "convert"):
        exact = _of_points(node, args) if known else Interval(*map(numeric.floats, args[0]))
        return nearest(exact) if single else with_nearest(exact)
    if node.kind == "float" and op in _ROUNDED_ONCE:
        exact = _of_points(node, args) if known and op != "pow" else _ROUNDED_ONCE[op](*args)
        return nearest(exact) if single else rounded(exact)
    if known:
        return _of_points(node, args)
    if op == "load":
        return _load(node, args)
    if node.kind == "int" and op not in ("where", "convert"):
        return _integer(op, args)
    return _EXACT[op](*args)


def _of_points(node: Node, args: list[Interval]) -> Interval:
    return Interval.point(numeric.step(node, [arg.low for arg in args]))
