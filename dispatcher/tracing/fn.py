"""What a traced function may call. On NumPy arrays and numbers, each computes its result in float64.

A reduction covers the row, which is the last axis, and its result broadcasts along that axis.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatcher.tracing import numeric, reductions, values
from dispatcher.tracing.values import Traced

__all__ = [
    "abs", "dot", "exp", "fast_exp", "log", "max", "maximum", "mean", "min", "minimum", "reduce", "rsqrt",
    "sigmoid", "size", "sqrt", "sum", "tanh", "where",
]  # fmt: skip


def _traced(*arguments: Any) -> bool:
    return any(isinstance(argument, Traced) for argument in arguments)


def _real(op: str, x: Any) -> Any:
    return values.real(op, x) if _traced(x) else numeric.apply(op, numeric.floats(x))


def _arithmetic(op: str, *args: Any) -> Any:
    return values.arithmetic(op, *args) if _traced(*args) else numeric.apply(op, *map(numeric.widened, args))


def _over_row(op: str, x: Any) -> Any:
    return reductions.builtin(op, x) if _traced(x) else numeric.apply(op, reductions.rows(x))


def reduce(x: Any, combine: Callable[[Any, Any], Any], identity: float) -> Any:
    """Combines all elements of the row, in any order and any grouping. An empty row gives `identity`.

    So `combine(a, b)` must be associative and commutative.
    """
    if _traced(x):
        return reductions.custom(x, combine, identity)

    def guarded(a: Any, b: Any) -> Any:
        result = combine(a, b)
        return np.where(np.isnan(result) & (a == identity) & (b == identity), identity, result)

    return numeric.fold(reductions.rows(x), guarded, float(identity))


def sum(x: Any) -> Any:
    """The sum of the row."""
    return _over_row("sum", x)


def dot(a: Any, b: Any) -> Any:
    """`sum(a * b)`, but faster: a product may be fused with its addition, and is then not rounded."""
    return sum(values.real("fusable_mul", a, b) if _traced(a, b) else numeric.floats(a) * numeric.floats(b))


def max(x: Any) -> Any:
    """The largest element of the row; NaN if any is NaN."""
    return _over_row("max_of", x)


def min(x: Any) -> Any:
    """The smallest element of the row; NaN if any is NaN."""
    return _over_row("min_of", x)


def mean(x: Any) -> Any:
    """The mean of the row."""
    return sum(x) / size(x)


def size(x: Any) -> Any:
    """The length of the row, an integer."""
    return reductions.size(x) if _traced(x) else np.int64(reductions.rows(x).shape[-1])


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`."""
    if _traced(condition, a, b):
        return values.select(condition, a, b)
    return np.where(condition, numeric.widened(a), numeric.widened(b))[()]


def maximum(a: Any, b: Any) -> Any:
    """The larger of two values; NaN if either is NaN."""
    return _arithmetic("max", a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two values; NaN if either is NaN."""
    return _arithmetic("min", a, b)


def abs(x: Any) -> Any:
    """The magnitude."""
    return _arithmetic("abs", x)


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return _real("exp", x)


def fast_exp(x: Any) -> Any:
    """`exp(x)`, but faster: a kernel gives 0 for a result below 2^-126."""
    return _real("fast_exp", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _real("log", x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return _real("sqrt", x)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return _real("rsqrt", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _real("tanh", x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return 1.0 / (1.0 + fast_exp(-1.0 * (x if _traced(x) else numeric.floats(x))))
