"""The output elements that outlive a case, to be compared between targets and saved."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.core.check.bounds import error_ratio
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.op import Expected
from dispatcher.core.contract.spec import flat_indices
from dispatcher.validation.report import Comparison

MAX_KEPT = 16384
"""Of each output. A larger one is represented by this many of its checked elements."""


@dataclass(frozen=True, slots=True)
class PackedVector:
    """A vector as little-endian bytes."""

    dtype: str
    data: bytes

    @classmethod
    def of(cls, array: Array) -> PackedVector:
        return cls(array.dtype.name, array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())

    def unpack(self) -> Array:
        return np.frombuffer(self.data, np.dtype(self.dtype).newbyteorder("<"))


@dataclass(frozen=True, slots=True)
class Positions:
    """Which elements of an output are kept, and the error bound of each."""

    shape: tuple[int, ...]
    indices: PackedVector | None
    """Ascending, into the flattened output. None stands for all of it."""
    bound: PackedVector

    def flat(self) -> Array:
        return np.arange(math.prod(self.shape)) if self.indices is None else self.indices.unpack()


@dataclass(frozen=True, slots=True)
class Elements:
    """Of one case: the positions by output, and the values by target and output."""

    positions: dict[str, Positions]
    values: dict[str, dict[str, PackedVector]]


class Chooser:
    """Picks the kept elements from the parts of a reference, as they come.

    A hash of the index decides, so the choice is spread over rows and columns, and the same on any machine.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._indices: Array = np.empty(0, np.int64)
        self._bound: Array = np.empty(0)
        self._pending: list[tuple[Array, Array]] = []
        self._pending_size = 0

    def add(self, index: tuple[Any, ...], bound: Array) -> None:
        flat = flat_indices(self._shape, index)
        self._pending.append((flat.ravel(), np.broadcast_to(bound, flat.shape).ravel()))
        self._pending_size += flat.size
        if self._pending_size > 4 * MAX_KEPT:
            self._merge()

    def positions(self) -> Positions:
        self._merge()
        size = math.prod(self._shape)
        indices = (
            None
            if len(self._indices) == size
            else PackedVector.of(self._indices.astype(np.min_scalar_type(size)))
        )
        with np.errstate(over="ignore"):
            bound = self._bound.astype(np.float32)
            bound = np.where(bound < self._bound, np.nextafter(bound, np.float32(np.inf)), bound)
        return Positions(self._shape, indices, PackedVector.of(bound))

    def _merge(self) -> None:
        parts = [(self._indices, self._bound), *self._pending]
        self._pending, self._pending_size = [], 0
        indices, first = np.unique(np.concatenate([flat for flat, _ in parts]), return_index=True)
        keep: Array | slice = slice(None)
        if len(indices) > MAX_KEPT:
            hashes = indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            keep = np.sort(np.argpartition(hashes, MAX_KEPT)[:MAX_KEPT])
        self._indices = indices[keep]
        self._bound = np.concatenate([bound for _, bound in parts])[first][keep]


def take(outputs: Mapping[str, Array], positions: Mapping[str, Positions]) -> dict[str, PackedVector]:
    return {
        name: PackedVector.of(outputs[name].flat[kept.flat().astype(np.intp)])
        for name, kept in positions.items()
    }


@dataclass(frozen=True)
class Side:
    """One target's kept elements, under the name that a report shows."""

    label: str
    positions: Mapping[str, Positions]
    values: Mapping[str, PackedVector]


def compare_sides(first: Side, second: Side) -> Comparison:
    """Over the elements that both have kept. Those with an infinite bound may differ, and do not count."""
    count, max_abs, max_ratio = 0, 0.0, 0.0
    worst_output = worst_index = None
    for name, positions in first.positions.items():
        other = second.positions[name]
        common, left, right = np.intersect1d(
            positions.flat(), other.flat(), assume_unique=True, return_indices=True
        )
        if not len(common):
            continue
        with np.errstate(invalid="ignore"):
            values = first.values[name].unpack()[left].astype(np.float64)
            others = second.values[name].unpack()[right].astype(np.float64)
            bound = positions.bound.unpack()[left].astype(np.float64) + other.bound.unpack()[right]
        error, ratio = error_ratio(values, Expected(name, (), others, bound, may_overflow=True))
        bounded = ~np.isinf(bound)
        ratio[~bounded] = 0
        count += int(np.count_nonzero(bounded))
        max_abs = max(max_abs, float(error.max()))
        if ratio.max() > max_ratio:
            max_ratio, worst_output = float(ratio.max()), name
            worst_index = tuple(map(int, np.unravel_index(int(common[ratio.argmax()]), positions.shape)))
    return Comparison(
        first.label,
        second.label,
        max_ratio <= 1,
        max_abs == 0,
        count,
        max_abs,
        max_ratio,
        worst_output,
        worst_index,
    )
