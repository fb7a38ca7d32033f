"""A tensor without its data: what ops and variants see."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from dispatcher.core.contract.dtypes import Array, DType

ALIGNMENT = 16
"""The widest access of any kernel, in bytes. Fresh allocations have at least this alignment."""


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    return tuple(strides[::-1])


# Not frozen, which would make it four times as dear, and a new shape makes dozens. So too a plan's parts.
@dataclass(slots=True, unsafe_hash=True)
class TensorSpec:
    """A view of a named buffer, never changed. As a kernel argument it is its first element's address."""

    buffer: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements; may be zero or negative."""
    dtype: DType
    misalignment: int = 0
    """The buffer's address modulo 16."""
    offset: int = 0
    """Bytes from the buffer's address to the first element."""
    packing: Hashable | None = None
    """What `Op.pack` said of its arrangement, where the tensor came from there."""

    @classmethod
    def dense(cls, buffer: str, shape: Sequence[int], dtype: DType) -> TensorSpec:
        """Row-major, with no gaps."""
        return cls(buffer, tuple(shape), dense_strides(shape), dtype)

    @classmethod
    def of_bytes(cls, buffer: str, count: int) -> TensorSpec:
        """So many bytes in a row."""
        return cls(buffer, (count,), (1,), np.dtype(np.uint8))

    @classmethod
    def in_place_of_arrays(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` as `Call.arguments` holds them, with each NumPy array taken to be dense."""
        return {
            name: cls.dense(name, value.shape, value.dtype) if isinstance(value, np.ndarray) else value
            for name, value in values.items()
        }

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the elements, without any gaps between them."""
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it is row-major, with no gaps."""
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in pairs)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and the end of the highest, counted from the first element."""
        low, high = 0, 1
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if not extent:
                return 0, 0
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def has_aligned_rows(self, alignment: int = ALIGNMENT) -> bool:
        """Whether the last axis is contiguous and every row starts on a multiple of `alignment` bytes."""
        shape, strides, size = self.shape, self.strides, self.dtype.itemsize
        if (self.misalignment + self.offset) % alignment or (shape[-1] > 1 and strides[-1] != 1):
            return False
        if not math.gcd(*strides[:-1]) * size % alignment:
            return True
        outer = zip(shape[:-1], strides[:-1], strict=True)
        return all(extent == 1 or stride * size % alignment == 0 for extent, stride in outer)

    def transpose(self, *axes: int) -> TensorSpec:
        """The view with its axes in that order."""
        pick = itemgetter(*axes) if len(axes) > 1 else tuple
        return self.view(pick(self.shape), pick(self.strides))

    def narrow(self, axis: int, start: int, count: int) -> TensorSpec:
        """The view of `count` elements along `axis`, from `start` on."""
        shape = list(self.shape)
        shape[axis] = count
        skipped = start * self.strides[axis] * self.dtype.itemsize
        return self.view(tuple(shape), self.strides, skipped)

    def broadcast_to(self, shape: Sequence[int]) -> TensorSpec:
        """The view with stride 0 along every axis that is added or has one element."""
        own = [0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(tuple(shape), (0,) * (len(shape) - len(own)) + tuple(own))

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], skipped: int = 0) -> TensorSpec:
        """Any view, which starts `skipped` bytes on."""
        offset = self.offset + skipped
        return TensorSpec(self.buffer, shape, strides, self.dtype, self.misalignment, offset, self.packing)


def flat_indices(shape: tuple[int, ...], index: tuple[Any, ...]) -> Array:
    """Where `output[index]` lies in the flattened output, in memory for that part alone."""
    flat: Array = np.broadcast_to(np.int64(0), shape)[index]
    for extent, coordinates in zip(shape, np.indices(shape, sparse=True), strict=True):
        flat = flat * extent + np.broadcast_to(coordinates, shape)[index]
    return np.asarray(flat)
