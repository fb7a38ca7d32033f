"""Runs a user's function on NumPy arrays, which is the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class _Immutable(np.ndarray[Any, Any]):
    """An array on which `a += b` makes a new value, as it does in a trace."""


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    setattr(_Immutable, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


def operand(value: Any) -> Any:
    """What a user's function may hold: a NumPy scalar, or an array that it cannot change."""
    array = np.asarray(value)
    return array.view(_Immutable) if array.ndim else array[()]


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
