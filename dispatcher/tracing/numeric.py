"""Runs a user's function on NumPy arrays, which is the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


class _Operand(np.ndarray[Any, Any]):
    """An array that behaves as a traced value does.

    `a += b` makes a new value, and a captured `np.float16` or `np.uint8` does not narrow a result.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return operand(getattr(ufunc, method)(*map(_widened, inputs), **options))


for _name in _IN_PLACE:
    setattr(_Operand, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


def _widened(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype == np.bool_:
        return array
    return array.astype(np.int64 if array.dtype.kind in "iu" else np.float64, copy=False)


def operand(value: Any) -> Any:
    """What a user's function may hold: a NumPy scalar or an array that it cannot change, in 64 bits."""
    array = _widened(value)
    return array.view(_Operand) if array.ndim else array[()]


def floats(value: Any) -> NDArray[np.float64]:
    return np.asarray(value, np.float64)


def halves(values: NDArray[Any], identity: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """The operands of one level of a tree over the last axis."""
    if values.shape[-1] % 2:
        values = np.concatenate([values, np.full_like(values[..., :1], identity)], axis=-1)
    return values[..., 0::2], values[..., 1::2]


def fold(values: NDArray[np.float64], combine: Callable[[Any, Any], Any], identity: float) -> NDArray[Any]:
    """Combines the identity and the whole last axis, which stays with one element."""

    def merged(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        return np.where((a == identity) & (b == identity), identity, floats(combine(operand(a), operand(b))))

    if values.shape[-1] == 0:
        return np.full((*values.shape[:-1], 1), identity)
    values = merged(np.full_like(values, identity), values)
    while values.shape[-1] > 1:
        values = merged(*halves(values, identity))
    return values
