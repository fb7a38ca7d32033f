"""Holds each element against its own bound."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dispatcher.core.contract.dtypes import Array, DType, element_type, is_float, is_poison, rounding_bound
from dispatcher.core.contract.op import Expected

DEVIATIONS = 8.0
"""A sum of independent rounding errors goes so far with a chance below 2 exp(-8^2 / 2), or 3e-14."""
_FLUSHED = 2.0**-120
"""Float32 holds few digits of a result below this, if the hardware does not flush it altogether."""


def sharpened(part: Expected) -> Expected:
    """The part, with the likely bound wherever that is less than a finite worst case."""
    model = part.rounding
    if model is None:
        return part
    with np.errstate(all="ignore"):
        likely = rounding_bound(part.value, model.drift + DEVIATIONS * model.noise, model.dtype)
        return replace(
            part, bound=np.where((likely < part.bound) & (part.bound < np.inf), likely, part.bound)
        )


def error_ratio(got: Array, expected: Expected) -> tuple[Array, Array]:
    """Each element's absolute error, and that error over `expected.bound`."""
    value = np.broadcast_to(expected.value, got.shape)
    with np.errstate(all="ignore"):
        wide = got.astype(np.float64)
        error = np.asarray(np.abs(wide - value))
        if got.dtype.kind in "iu" and value.dtype.kind in "iu":  # Beyond 2^53, neighbours are one float.
            error = np.asarray(np.maximum(error, got != value))
        ratio = np.asarray(error / expected.bound)
        odd = ~np.isfinite(ratio)
        if odd.any():
            there, want, bound = wide[odd], value[odd], np.broadcast_to(expected.bound, got.shape)[odd]
            same = ((there == want) & ~(error[odd] > 0)) | (np.isnan(there) & np.isnan(want))
            free = is_unbounded(want, bound, got.dtype)
            # A result beyond the type's range rounds to infinity.
            reach = np.sign(there) * want + np.where(free, 0, bound)
            same |= np.isinf(there) & (reach > element_type(got.dtype).largest)
            excused = free & (np.isfinite(there) | np.broadcast_to(expected.may_overflow, got.shape)[odd])
            error[odd] = np.where(same, 0, np.nan_to_num(error[odd], nan=np.inf, posinf=np.inf))
            ratio[odd] = np.where(same | (excused & ~is_poison(got[odd])), 0, np.inf)
    return error, ratio


def is_unbounded(value: Array, bound: Array, dtype: DType) -> Array:
    """Where every number of `dtype` is in bounds. A reference that is not finite must be met exactly."""
    unbounded: Array = (bound >= element_type(dtype).largest + np.abs(value)) & np.isfinite(value)
    return unbounded


def is_weak(got: Array, expected: Expected) -> Array:
    """Where an error as large as the output would pass.

    Any row has elements near zero, so their bound is also held against the size that is usual in the row,
    unless zeros would pass for all of it. A row of zeros has no size to hold a bound against.
    """
    kind = element_type(got.dtype)
    step = max(2 * kind.smallest_normal * kind.unit_roundoff, _FLUSHED) if is_float(got.dtype) else 1
    size = np.atleast_1d(np.abs(np.broadcast_to(expected.value, got.shape)))
    least = max(step, expected.scale)
    hidden = expected.bound >= size
    weak: Array = hidden & (expected.bound >= least) & (size < np.inf)
    if weak.any():
        with np.errstate(over="ignore"):
            usual = np.sqrt(np.square(np.where(size < np.inf, size, 0.0)).mean(axis=-1, keepdims=True))
        weak &= (usual > 0) & ((expected.bound >= usual) | hidden.all(axis=-1, keepdims=True))
    if expected.estimated:  # It says so of a NaN that shows nothing.
        weak = weak | (np.isnan(size) & (expected.bound == np.inf))
    return weak.reshape(got.shape)
