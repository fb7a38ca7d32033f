"""Whether tensors share memory. Views may interleave without that, as those of a fused QKV do."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors.base import array_at

_ANYWHERE = 2**46
_MAX_WORK = 10**6


def overlaps_itself(spec: TensorSpec) -> bool:
    """True unless each axis steps over all that the finer ones cover."""
    covered = 1
    for step, extent in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if extent > 1 and step < covered:
            return spec.size > 0
        covered += step * (extent - 1)
    return False


@lru_cache(maxsize=1024)
def share_memory(first: TensorSpec, second: TensorSpec, distance: int) -> bool:
    """For tensors whose addresses are `distance` bytes apart. True where it is too hard to tell."""
    try:
        views = array_at(_ANYWHERE, first), array_at(_ANYWHERE + distance, second)
        return np.shares_memory(*views, max_work=_MAX_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
