"""Takes the values of a call's scalars out of its signature. They travel in the place of addresses."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Sequence
from numbers import Integral, Number
from typing import Any, TypeAlias

from dispatcher.core.contract.dtypes import REAL_TYPES
from dispatcher.core.tensors import framework_of
from dispatcher.core.tensors.base import HOST, Layout, array_at

NumberSlot: TypeAlias = tuple[int, tuple[type, ...], float, float, tuple[float, ...]]
"""A slot, and its `Scalar`'s kinds, limits and steps. Beyond those limits each value has its own plan."""

_layouts: dict[Any, Layout] = {}


def number_in(value: Any, signature: Any, ptr: int) -> Any:
    """Python's number for any other, or for a tensor of no axes on the host. Anything else as it is."""
    kind: type = type(value)
    if framework := framework_of(kind):
        if signature[1][0]:  # Its shape.
            return value
        if signature not in _layouts:
            _layouts[signature] = framework.layout("a scalar", value, signature[1])
        layout = _layouts[signature]
        return array_at(ptr, layout.spec("", ptr)).item() if layout.place == HOST else value
    if value is None or kind is bool or not isinstance(value, REAL_TYPES):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def take_numbers(
    slots: Iterable[NumberSlot], values: Sequence[Any], signatures: list[Any], addresses: list[Any]
) -> None:
    """Changes what `probe_all` gave. This is the hot path."""
    for slot, kinds, low, high, steps in slots:
        number = values[slot]
        if (
            type(number) in kinds
            or type(number := number_in(number, signatures[slot], addresses[slot])) in kinds
        ):
            # Packed parameters are found by their addresses, where -0.0 would pass for 0.0.
            usual = low <= number <= high and (number or str(number) != "-0.0")
            step = bisect(steps, number) if usual else (type(number), number or str(number))
            signatures[slot] = Number, step, bool in kinds and type(number)
            addresses[slot] = number
