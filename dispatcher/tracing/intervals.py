"""Interval arithmetic over a graph: where the exact value and any float32 result of its C++ must lie.

An end that is NaN means that nothing is known. The errors are those that arch/elementary.h states.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dispatcher.tracing.graph import Graph, Node

ROUNDOFF = 2.0**-24 * (1 + 2.0**-10)
"""Of one float32 operation, with room for the rounding of these float64 sums and of the reference."""
_APPROXIMATE = 2.0**-22 + ROUNDOFF
_TINY = 2.0**-126
FLOAT_MAX = float(np.finfo(np.float32).max)
_INT64 = np.iinfo(np.int64)


class Interval(NamedTuple):
    low: Any
    high: Any

    @classmethod
    def point(cls, value: Any) -> Interval:
        return cls(value, value)

    @classmethod
    def single(cls, value: float) -> Interval:
        """A number, and the float32 that stands for it."""
        with np.errstate(over="ignore"):
            near = np.float64(np.float32(value))
        return cls.point(near) if near == value else hull([np.float64(value), near])

    @property
    def ends(self) -> tuple[Any, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    def radius(self, value: Any) -> Any:
        """How far it reaches from `value`. A value outside does not widen it, so a wrong graph shows."""
        centre = np.clip(value, self.low, self.high)
        reach = (np.where(end == centre, 0.0, np.abs(end - centre)) for end in self)
        radius = np.maximum(*reach)
        return np.where(np.isnan(radius), np.inf, radius)


def hull(values: Iterable[Any]) -> Interval:
    listed = list(values)
    return Interval(reduce(np.minimum, listed), reduce(np.maximum, listed))


def rounded(x: Interval, relative: Any = ROUNDOFF) -> Interval:
    """Widened by a relative error, by a flush of subnormals, and by overflow. Zero keeps its side."""
    low = x.low * (1 - np.copysign(relative, x.low))
    high = x.high * (1 + np.copysign(relative, x.high))
    return _flushed(
        Interval(np.where(low < -FLOAT_MAX, -np.inf, low), np.where(high > FLOAT_MAX, np.inf, high))
    )


def _flushed(x: Interval) -> Interval:
    low, high = (np.abs(end) < _TINY for end in x)
    if not (np.any(low) or np.any(high)):
        return x
    below, above = np.where(x.low < 0, -_TINY, 0.0), np.where(x.high > 0, _TINY, 0.0)
    return Interval(np.where(low, below, x.low), np.where(high, above, x.high))


def _magnitude(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0.0), np.maximum(-x.low, x.high))


def _product(a: Interval, b: Interval) -> Interval:
    if a is b:
        return rounded(Interval(*map(np.square, _magnitude(a))))
    return rounded(hull(x * y for x in a.ends for y in b.ends))


def _quotient(a: Interval, b: Interval) -> Interval:
    low, high = _flushed(b)
    pole = (low <= 0) & (high >= 0)
    inverse = Interval(np.where(pole, np.nan, 1 / high), np.where(pole, np.nan, 1 / low))
    return _product(a, rounded(inverse, _APPROXIMATE))


def _exp(x: Interval) -> Interval:
    # The product with log2(e) has two roundings, the constant's included.
    return rounded(Interval(*map(np.exp, rounded(x, 2 * ROUNDOFF))), _APPROXIMATE)


def _log(x: Interval) -> Interval:
    low, high = map(np.log, _flushed(x))
    return rounded(Interval(low - _APPROXIMATE, high + _APPROXIMATE), _APPROXIMATE + 2 * ROUNDOFF)


def _rsqrt(x: Interval) -> Interval:
    low, high = _flushed(x)
    return rounded(Interval(1 / np.sqrt(high), 1 / np.sqrt(low)), _APPROXIMATE)


def _less(a: Interval, b: Interval) -> Interval:
    return Interval(a.high < b.low, ~(a.low >= b.high))


def _less_or_equal(a: Interval, b: Interval) -> Interval:
    return Interval(a.high <= b.low, ~(a.low > b.high))


def _equal(a: Interval, b: Interval) -> Interval:
    return Interval((a.low == b.high) & (a.high == b.low), ~((a.low > b.high) | (a.high < b.low)))


def select(condition: Interval, a: Interval, b: Interval) -> Interval:
    chosen = [Interval(*(np.where(end, x, y) for x, y in zip(a, b, strict=True))) for end in condition.ends]
    return Interval(np.minimum(chosen[0].low, chosen[-1].low), np.maximum(chosen[0].high, chosen[-1].high))


def _to_float(x: Interval) -> Interval:
    wide = [np.asarray(end, np.float64) for end in x.ends]
    return hull([*wide, *(end.astype(np.float32).astype(np.float64) for end in wide)])


def _ratio(a: Interval, b: Interval) -> Interval:
    """The division is correctly rounded, so a quotient that float32 holds has no error."""
    exact = Interval.point(a.low / b.low)
    known = (a.low == a.high) & (b.low == b.high)
    return select(Interval.point(known), _to_float(exact), _quotient(a, b))


def _increasing(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *args: Interval(*map(function, *args))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: rounded(Interval(a.low + b.low, a.high + b.high)),
    "sub": lambda a, b: rounded(Interval(a.low - b.high, a.high - b.low)),
    "mul": _product,
    "div": _quotient,
    "ratio": _ratio,
    "neg": lambda x: Interval(-x.high, -x.low),
    "abs": _magnitude,
    "max": _increasing(np.maximum),
    "min": _increasing(np.minimum),
    "rint": _increasing(np.rint),
    "exp": _exp,
    "log": _log,
    "sqrt": lambda x: rounded(Interval(*map(np.sqrt, _flushed(x))), _APPROXIMATE),
    "rsqrt": _rsqrt,
    "tanh": lambda x: rounded(Interval(*map(np.tanh, x)), 2.0**-18),
    "convert": _to_float,
    "where": select,
    "lt": _less,
    "le": _less_or_equal,
    "eq": _equal,
    "and": _increasing(operator.and_),
    "or": _increasing(operator.or_),
    "xor": lambda a, b: hull(x ^ y for x in a.ends for y in b.ends),
    "not": lambda x: Interval(~x.high, ~x.low),
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, f"__{name}__")
    for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "and", "or", "xor")
} | {"not": operator.invert, "max": np.maximum, "min": np.minimum}


def _integer(op: str, args: list[Interval]) -> Interval:
    """Integers are exact, unless a comparison of floats that may go either way chose them."""
    if op == "convert":
        return Interval(*(np.asarray(end, np.int64) for end in args[0]))
    value = _INTEGER_FUNCTIONS[op](*(arg.low for arg in args))
    doubts = [arg.low != arg.high for arg in args if arg.low is not arg.high]
    if not doubts:
        return Interval.point(value)
    doubt = reduce(operator.or_, doubts)
    return Interval(np.where(doubt, _INT64.min, value), np.where(doubt, _INT64.max, value))


def step(node: Node, args: list[Interval]) -> Interval:
    """The interval of a constant or of an element-wise operation."""
    if node.op == "constant":
        if node.kind == "float":
            return Interval.single(node.number)
        return Interval.point(np.int64(node.number) if node.kind == "int" else np.bool_(node.number))
    if node.kind == "int" and node.op != "where":
        return _integer(node.op, args)
    return _RULES[node.op](*args)


def enclose(
    graph: Graph,
    root: int,
    known: Mapping[int, Interval],
    rule: Callable[[int, Mapping[int, Interval]], Interval | None] | None = None,
) -> Interval:
    """The interval of `root`, given the `known` nodes. `rule` replaces `step`, and may skip nodes."""
    found = dict(known)
    order = graph.needed([root], known)
    last_use = {arg: index for index in order for arg in graph.nodes[index].args}
    with np.errstate(all="ignore"):
        for index in order:
            node = graph.nodes[index]
            interval = rule(index, found) if rule else step(node, [found[arg] for arg in node.args])
            if interval is None:
                continue
            found[index] = interval
            for arg in node.args:
                # Only whole rows are worth freeing, and a combining function may still want the others.
                if last_use[arg] == index and arg in found and np.shape(found[arg].low)[-1:] > (1,):
                    del found[arg]
    return found[root]
