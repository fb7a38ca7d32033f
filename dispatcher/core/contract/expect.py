"""Checks of an op's arguments. Each error names the argument, what came and what was expected."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, cast

import numpy as np

from dispatcher.core.contract.dtypes import REAL_TYPES, Array, DType
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.errors import InputError
from dispatcher.support.spelling import nearest


class Symbolic:
    """Stands for a number of any value while a graph is traced. `expect_number` and `expect_integer` pass it.

    An op that reads it fails, and is asked again with the real number, to which the graph is then tied.
    """

    def __bool__(self) -> bool:
        raise TypeError("a symbolic number has no value")

    def __eq__(self, other: object) -> bool:
        return bool(self)


class SpellingError(InputError):
    """The argument `name`, or with `of_value` its value, is none of `choices`. It may still spell one."""

    def __init__(
        self, message: str, name: str = "", choices: Iterable[str] = (), of_value: bool = False
    ) -> None:
        super().__init__(message)
        self.name, self.choices, self.of_value = name, tuple(choices), of_value


def describe(value: object) -> str:
    if isinstance(value, TensorSpec):
        return f"a {value.dtype.name} tensor of shape {value.shape}"
    return f"{type(value).__name__} {value!r:.60}"


def expect_tensor(
    arguments: Mapping[str, Any],
    name: str,
    dtypes: DType | Sequence[DType],
    shape: Sequence[int | str] | None = None,
) -> TensorSpec:
    """The tensor `name`. In `shape`, a string names an axis that may have any size."""
    value = arguments[name]
    allowed = (dtypes,) if isinstance(dtypes, np.dtype) or not isinstance(dtypes, Sequence) else dtypes
    if not isinstance(value, TensorSpec):
        raise InputError(f"{name} is {describe(value)}; expected a tensor")
    if value.dtype not in allowed:
        raise InputError(f"{name} has dtype {value.dtype}; expected {' or '.join(map(str, allowed))}")
    if shape is not None:
        fits = len(value.shape) == len(shape)
        for axis, want in enumerate(shape):
            fits = fits and (not isinstance(want, int) or want == value.shape[axis])
        if not fits:
            raise InputError(f"{name} has shape {value.shape}; expected [{', '.join(map(str, shape))}]")
    return value


def expect_number(arguments: Mapping[str, Any], name: str) -> float:
    """The finite number `name`."""
    value = arguments[name]
    if isinstance(value, Symbolic):
        return cast(float, value)
    if isinstance(value, REAL_TYPES) and not isinstance(value, bool):
        with suppress(OverflowError):  # An integer beyond float64.
            if math.isfinite(value):
                return float(value)
    raise InputError(f"{name} is {describe(value)}; expected a finite number")


def expect_integer(arguments: Mapping[str, Any], name: str, low: int, high: int = 2**31 - 1) -> int:
    """The integer `name`, from `low` to `high` inclusive."""
    value = arguments[name]
    if isinstance(value, Symbolic):
        return cast(int, value)
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or not low <= int(value) <= high:
        raise InputError(f"{name} is {describe(value)}; expected an integer from {low} to {high}")
    return int(value)


def expect_choice(arguments: Mapping[str, Any], name: str, choices: Sequence[str]) -> str:
    """The word `name`, one of `choices`. A size that is checked so may be typed in the usual spellings."""
    value = arguments[name]
    if isinstance(value, str) and value in choices:
        return value
    raise SpellingError(f"{name} is {value!r:.60}{nearest(value, choices)}", name, choices, of_value=True)


def expect_within(
    name: str, values: Array, low: float, high: float, meaning: str = "", *, where: Array | bool = True
) -> None:
    """That the elements of the tensor `name`, or those at `where`, are from `low` to `high` inclusive.

    `meaning` ends the error, and says where the limits come from.
    """
    outside = where & ~((values >= low) & (values <= high))
    if outside.any():
        index = np.argwhere(outside)[0].tolist()
        expected = f"{low} to {high}, {meaning}" if meaning else f"{low} to {high}"
        raise InputError(f"{name}{index or ''} is {values[tuple(index)]}; expected {expected}")


def expect_sizes(op: str, sizes: Iterable[str], known: Collection[str]) -> None:
    """That `Op.sample_inputs` was given no size but the `known` ones. The error calls the op `op`."""
    for name in sizes:
        if name not in known:
            raise SpellingError(f"{op} has no size {name!r}{nearest(name, known)}", name, known)
