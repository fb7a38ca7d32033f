"""What a correct attention kernel may lose. docs/check.md gives the reasons."""

from __future__ import annotations

import numpy as np

from dispatcher.plugin import Array, DType, element_type

ADDITION = 2.0**-23
"""Relative, for one step of a float32 sum. Matrix units truncate, which loses twice what rounding does."""
FLUSHED_SUM = 2.0**-126
"""Absolute, for one step of a matrix unit's sum. gfx90a and RDNA3 turn a subnormal one into zero."""
ALIGNED_SUBNORMAL = 2.0**-10
"""Relative. RDNA aligns a subnormal factor as if it were the smallest normal number, and loses digits."""
FEW_ROUNDINGS = 2.0**-21
"""Relative, for a short chain of float32 operations, such as a change to base 2 and a multiply-add."""
HARDWARE_EXP = 2.0**-22
"""Relative, for the instruction that gives the factor of a rescale."""
POLYNOMIAL_EXP = 1e-4
"""Relative, for a weight that is then rounded to 16 bits."""
TANH = 2.0**-20
"""Absolute."""
LARGEST_PLAIN_CAP = 4096
"""Above it that error would drown small scores, so there the tanh must be relatively accurate near zero.
In float32 it always must."""
MIN_TILE_KEYS = 16
"""A kernel rescales at most once for so many keys."""
LARGEST_WEIGHT = 256
"""The running maximum may lag the true one by so much."""
LARGEST_LIFT = 4
"""Rounding may put it so far above the true one. With no limit, a row could lose all its weights and pass."""
FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_LOG_SUM = 32
"""The logarithm of a sum of 2^31 weights of 256 is below this."""


def exp_error(dtype: DType) -> float:
    """Relative, for a weight."""
    return FEW_ROUNDINGS if dtype == np.float32 else POLYNOMIAL_EXP


def smallest_normal(dtype: DType) -> float:
    return element_type(dtype).smallest_normal


def flushable(magnitudes: Array, dtype: DType) -> Array:
    """The subnormal ones among `magnitudes`, which some matrix units read as zero. The rest become 0."""
    return np.where(magnitudes < smallest_normal(dtype), magnitudes, 0.0)


class Subnormals:
    """Those of K or V, as [heads, Sk, D]. A matrix unit reads all of them as zero, or none."""

    def __init__(self, tensor: Array, magnitudes: Array, dtype: DType) -> None:
        small = (magnitudes < smallest_normal(dtype)) & (magnitudes > 0)
        self._keys = np.flatnonzero(small.any(axis=2).any(axis=0))
        self._values = np.where(small[:, self._keys], tensor[:, self._keys], 0.0)

    def among(self, columns: slice) -> tuple[Array, Array]:
        """The keys that have any, counted from the first of `columns`, and those keys with no other value."""
        part = slice(*np.searchsorted(self._keys, [columns.start, columns.stop]))
        return self._keys[part] - columns.start, self._values[:, part]
