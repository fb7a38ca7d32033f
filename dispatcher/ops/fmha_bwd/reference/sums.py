"""The sums that make the gradients, each with a worst-case bound and a likely error."""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.attention.reference import precision
from dispatcher.ops.common.attention.reference.rounding import SCORE_NOISE, honest_rounding, repeats, ties
from dispatcher.ops.common.partial_sums import product_and_swing
from dispatcher.ops.fmha_bwd.reference.terms import Inexact
from dispatcher.plugin import Array, DType, Expected, Rounding, element_type, rounding_bound

_CANCELLED = 4
"""An error within so many times what cancellation leaves is small, whatever the size of the gradient."""
_LEANING = 1 / 4
"""The share of its bound that a weight's error may have in common with its row, as that of delta has."""


class Factors:
    """K, Q or dO as [heads, terms, D], and what the bound needs of it."""

    def __init__(self, tensor: Array, config: AttentionConfig) -> None:
        self.dtype = dtype = config.dtype
        self.scatters = config.data_type == "fp32" and config.score_mod is None
        self.values, self.magnitudes = tensor, np.abs(tensor)
        self.squares, self.repeats = np.square(tensor), repeats(tensor)
        self.largest = self.magnitudes.max(axis=(1, 2), keepdims=True, initial=0)
        self.subnormals = precision.Subnormals(tensor, self.magnitudes, dtype)

    def weighted(
        self,
        output: str,
        index: tuple[Any, ...],
        weights: Inexact,
        part: slice,
        scale: float,
        cancelled: Array,
    ) -> Expected:
        """`scale * weights @ self[part]`, where a kernel rounds the weights to the dtype first."""
        kind, sizes = element_type(self.dtype), np.abs(weights.value)
        u, count = kind.unit_roundoff, sizes.shape[2]
        value, swing = product_and_swing(weights.value, self.values[:, part])
        highest = sizes + weights.error

        # A subnormal weight is rounded as coarsely as the smallest normal one, and the least are simply lost.
        lost = highest < max(2 * u * kind.smallest_normal, 4 * precision.FLUSHED_SUM)
        shares = np.where(lost, 0.0, np.maximum(sizes, kind.smallest_normal))
        aligned = np.where(sizes < kind.smallest_normal, precision.ALIGNED_SUBNORMAL * highest, 0.0)
        certain = np.where(lost, highest, aligned)
        small_terms, small = self.subnormals.among(part)
        flushed = highest[..., small_terms] @ np.abs(small) + (count + 8) * precision.FLUSHED_SUM
        if self.dtype == np.float32:  # As a sum of bf16 terms, a value may lose those that are subnormal.
            certain += np.where(highest > 0, precision.FLUSHED_SUM, 0.0)
            flushed += precision.FLUSHED_SUM * highest.sum(axis=2, keepdims=True)
        moves = certain + weights.error + u * (shares + weights.error)
        moves += np.expm1((count + 8) * precision.ADDITION) * highest
        worst = abs(scale) * (moves @ self.magnitudes[:, part] + flushed)

        # As in the forward pass, a weight's own error is lost in the noise of its rounding, up to that size.
        # In float32 it is the noise itself.
        beyond = np.maximum(weights.error - u * shares, 0)
        if self.scatters:
            shares, beyond = np.hypot(shares, beyond * (SCORE_NOISE * np.sqrt(3) / u)), _LEANING * beyond
        certain += beyond
        drift = certain @ self.magnitudes[:, part] + flushed
        depths = np.log(shares / shares.max(axis=2, keepdims=True, initial=kind.smallest_normal))
        alike = np.maximum(ties(np.nan_to_num(depths, nan=-np.inf), self.dtype), self.repeats[..., part])
        model = honest_rounding(shares, alike, self.squares[:, part], value, swing, drift, self.dtype)
        rounding = Rounding(
            self.dtype, *(abs(scale) * each for each in (model.noise, model.drift, model.shared))
        )

        # A matrix product multiplies a hidden value by zero, which keeps a NaN or an infinity.
        overflows = ~np.isfinite(self.largest) | (highest > kind.largest).any(axis=2, keepdims=True)
        overflows = overflows | (highest.sum(axis=2, keepdims=True) * self.largest > precision.FLOAT32_MAX)
        floor = abs(scale) * cancelled.sum(axis=2, keepdims=True) * self.largest
        return judged(output, index, Inexact(scale * value, worst), self.dtype, floor, overflows, rounding)


def judged(
    output: str,
    index: tuple[Any, ...],
    exact: Inexact,
    dtype: DType,
    cancelled: Array,
    overflows: Array | bool = False,
    rounding: Rounding | None = None,
) -> Expected:
    """A gradient that is rounded to `dtype` once. One that depends on a NaN or an infinity has no bound."""
    overflows = overflows | ~np.isfinite(exact.value + exact.error)
    value = np.where(np.isfinite(exact.value), exact.value, 0.0)
    bound = np.where(overflows, np.inf, rounding_bound(value, exact.error, dtype))
    scale = _CANCELLED * float(cancelled.max(initial=0, where=np.isfinite(cancelled)))
    return Expected(output, index, value, bound, overflows, rounding=rounding, scale=scale)
