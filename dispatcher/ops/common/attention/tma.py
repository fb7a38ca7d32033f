"""What TMA can read."""

from __future__ import annotations

from dispatcher.plugin import TensorSpec

PANEL = 64
"""The columns of a box."""
NEEDS = "contiguous rows that start on multiples of 16 bytes, and no negative stride"
_MAX_STRIDE_BYTES = 2**40


def suits_tma(tensor: TensorSpec) -> bool:
    steps = (
        stride * tensor.dtype.itemsize
        for n, stride in zip(tensor.shape, tensor.strides, strict=True)
        if n > 1
    )
    return tensor.has_aligned_rows() and all(0 <= step < _MAX_STRIDE_BYTES for step in steps)
