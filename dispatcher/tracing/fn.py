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
    "abs", "exp", "log", "max", "maximum", "mean", "min", "minimum", "reduce", "rsqrt", "sigmoid", "size",
    "sqrt", "sum", "tanh", "where",
]  # fmt: skip


def _traced(*arguments: Any) -> bool:
    return any(isinstance(argument, Traced) for argument in arguments)


def _real(op: str, compute: Callable[[Any], Any], x: Any) -> Any:
    return values.real(op, x) if _traced(x) else numeric.operand(compute(numeric.floats(x)))


def _over_row(op: str, ufunc: np.ufunc, x: Any) -> Any:
    if _traced(x):
        return reductions.builtin(op, x)
    initial = reductions.IDENTITIES[op]
    return numeric.operand(ufunc.reduce(reductions.rows(x), axis=-1, keepdims=True, initial=initial))


def reduce(x: Any, combine: Callable[[Any, Any], Any], identity: float) -> Any:
    """Combines `identity` and all elements of the row, in any order and any grouping.

    So `combine(a, b)` must be associative and commutative, and `identity` must leave a result unchanged.
    """
    if _traced(x):
        return reductions.custom(x, combine, identity)
    return numeric.operand(numeric.fold(reductions.rows(x), combine, float(identity)))


def sum(x: Any) -> Any:
    """The sum of the row."""
    return _over_row("sum", np.add, x)


def max(x: Any) -> Any:
    """The largest element of the row; NaN if any is NaN."""
    return _over_row("max_of", np.maximum, x)


def min(x: Any) -> Any:
    """The smallest element of the row; NaN if any is NaN."""
    return _over_row("min_of", np.minimum, x)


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
    return numeric.operand(np.where(condition, a, b))


def maximum(a: Any, b: Any) -> Any:
    """The larger of two values; NaN if either is NaN."""
    return values.arithmetic("max", a, b) if _traced(a, b) else numeric.operand(np.maximum(a, b))


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two values; NaN if either is NaN."""
    return values.arithmetic("min", a, b) if _traced(a, b) else numeric.operand(np.minimum(a, b))


def abs(x: Any) -> Any:
    """The magnitude."""
    return values.arithmetic("abs", x) if _traced(x) else numeric.operand(np.abs(x))


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return _real("exp", np.exp, x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _real("log", np.log, x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return _real("sqrt", np.sqrt, x)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return _real("rsqrt", lambda value: 1 / np.sqrt(value), x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _real("tanh", np.tanh, x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return 1.0 / (1.0 + exp(-1.0 * x))
