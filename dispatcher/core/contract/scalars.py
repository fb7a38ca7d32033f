"""Operands whose values a plan leaves open, so that a new one plans nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dispatcher.core.contract.dtypes import ELEMENT_TYPES
from dispatcher.core.contract.expect import describe
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.errors import InputError

_FLOAT32_MAX = ELEMENT_TYPES["float32"].largest
_RANGES = {(-row.largest, row.largest): f"within the range of {name}" for name, row in ELEMENT_TYPES.items()}


@dataclass(frozen=True)
class Scalar:
    """A number from `low` to `high`, or a tensor of no axes. One on the host counts as its number."""

    low: float = -_FLOAT32_MAX
    high: float = _FLOAT32_MAX
    integer: bool = False
    steps: tuple[float, ...] = ()
    """Ascending. A plan may differ between the numbers below a step and those from it on."""
    infinite: bool = False
    """Both infinities are valid too."""
    or_axes: bool = False
    """It may be a tensor with axes instead, which the op checks."""
    typed: bool = False
    """It may be a bool too, and a plan may differ between a float, an int and a bool."""
    host_only: bool = False
    """A tensor on the device is an error."""

    @property
    def kinds(self) -> tuple[type, ...]:
        return ((int,) if self.integer else (float, int)) + (bool,) * self.typed

    def check(self, name: str, value: Any) -> None:
        """For one of Python's numbers, or a `TensorSpec`."""
        if isinstance(value, TensorSpec) and self.host_only:
            raise InputError(f"{name} is {describe(value)}; expected a number, or a host tensor of no axes")
        if isinstance(value, TensorSpec):
            floats = () if self.integer else ("float16", "bfloat16", "float32", "float64")
            valid = self.or_axes if value.shape else value.dtype.kind in "iu" or value.dtype.name in floats
        else:
            valid = type(value) in self.kinds and (
                self.low <= value <= self.high or (self.infinite and abs(value) == math.inf)
            )
        if not valid:
            kind = "an integer" if self.integer else "a number" if self.infinite else "a finite number"
            limits = _RANGES.get((self.low, self.high), f"from {self.low} to {self.high}")
            raise InputError(f"{name} is {describe(value)}; expected {kind} {limits}, or a tensor of no axes")


@dataclass(slots=True)
class Computed:
    """A kernel's argument that follows the call's numbers of these `names`. See `Call.computed`."""

    names: tuple[str, ...]
    function: Callable[[Mapping[str, Any]], Any]
