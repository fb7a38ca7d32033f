"""What TMA can read."""

from __future__ import annotations

from dispatcher.plugin import TensorSpec

PANEL = 64
"""The columns of a box."""
NEEDS = "contiguous rows that start on multiples of 16 bytes, and no negative stride"
_MAX_STRIDE_BYTES = 2**40


def suits_tma(tensor: TensorSpec) -> bool:
    size, strides = tensor.dtype.itemsize, tensor.strides
    if min(strides) < 0 or max(strides) * size >= _MAX_STRIDE_BYTES:
        pairs = zip(tensor.shape, strides, strict=True)
        if any(n > 1 and not 0 <= stride * size < _MAX_STRIDE_BYTES for n, stride in pairs):
            return False
    return tensor.has_aligned_rows()
