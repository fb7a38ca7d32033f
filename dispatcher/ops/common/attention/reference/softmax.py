"""The softmax and the second product, and how far a kernel's results may be from them.

If a kernel gets the weights p as p (1 + d), in the numerator and the denominator alike, the output moves by

    sum(p d (v - out)) / sum(p (1 + d)),

which is at most sum(p |d| (|v| + |out|)) over the smallest that the denominator can be. The rounding of P and
the additions touch only one side of the fraction, and add terms of their own.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from dispatcher.ops.common.attention.reference import precision
from dispatcher.ops.common.attention.reference.rounding import (
    SCORE_DRIFT,
    SCORE_NOISE,
    honest_rounding,
    repeats,
    ties,
    with_score_noise,
)
from dispatcher.ops.common.attention.reference.scores import Scores
from dispatcher.ops.common.partial_sums import product_and_swing
from dispatcher.plugin import DATA_TYPES, Array, DType, Rounding, rounding_bound, unit_roundoff

Bounded: TypeAlias = tuple[Array, Array, Array]
"""Exact values, the bound on a kernel's distance from each, and where it may overflow."""


class Values:
    """V as [heads, Sk, Dv], and what the bound needs of it."""

    def __init__(self, v: Array, dtype: DType) -> None:
        self.dtype = dtype
        self.raw = v
        finite = np.isfinite(v)
        self.finite = bool(finite.all())
        self.v = v if self.finite else np.where(finite, v, 0.0)
        self.magnitudes = np.abs(self.v)
        self.largest = self.magnitudes.max(axis=1, keepdims=True, initial=0)
        self.subnormals = precision.Subnormals(self.v, self.magnitudes, dtype)
        self.squares = np.square(self.v)
        self.repeats = repeats(self.v)

    def with_specials(self, out: Array, visible: Array, columns: slice) -> Array:
        """Adds the values that are not finite, to the rows that see them and to no other."""
        v = self.raw[:, columns]
        for special, places in ((np.nan, np.isnan(v)), (np.inf, v == np.inf), (-np.inf, v == -np.inf)):
            out = out + np.where(visible @ places, special, 0.0)
        return out


def _factor_out_dominant(scores: Array, errors: Array, total: Array) -> Array:
    """Where one key has most of a row's weight, makes `errors` relative to its own, and returns that one.

    An error that all scores share moves only the LSE. So a clear winner is checked closely even if huge.
    """
    if not scores.size:
        return np.zeros_like(total)
    winner = scores.argmax(axis=2, keepdims=True)
    own = np.take_along_axis(errors, winner, axis=2)
    common = np.where((total < 2) & np.isfinite(own), own, 0.0)
    errors += common
    np.put_along_axis(errors, winner, own - common, axis=2)
    return common


def attend(
    given: Scores, sinks: Array | None, values: Values, columns: slice, dropout: Array | float = 1.0
) -> tuple[Bounded, Rounding, Bounded]:
    """The output of some rows, what rounding is likely to do to it, and their LSE.

    `dropout` is a factor on each weight, in the numerator alone.
    """

    def kept(weights: Array) -> Array:
        return weights[keys] * dropout if np.ndim(dropout) else weights[keys]

    scores, errors = given.values, given.errors
    keys = np.s_[..., : scores.shape[2]]
    visible = scores != -np.inf
    seen = np.count_nonzero(visible, axis=2, keepdims=True)
    float32 = values.dtype == np.float32
    gain = np.max(dropout, initial=1)
    largest = values.largest * gain
    rescales = np.minimum(seen, values.v.shape[1] // precision.MIN_TILE_KEYS + 1)
    if sinks is not None:  # A sink is one more key, whose value is zero.
        scores = np.concatenate([scores, sinks[..., None]], axis=2)
        errors = np.pad(errors, ((0, 0), (0, 0), (0, 1)))

    row_max = scores.max(axis=2, keepdims=True, initial=-np.inf)
    empty = row_max == -np.inf
    row_max[empty] = 0
    scores -= row_max
    errors += precision.FEW_ROUNDINGS * (2 * np.abs(row_max) + precision.MAX_LOG_SUM - scores)
    errors += precision.exp_error(values.dtype) + rescales * precision.HARDWARE_EXP
    np.copyto(errors, 0.0, where=scores == -np.inf)

    weights = np.exp(scores)
    total = np.where(empty, 1.0, weights.sum(axis=2, keepdims=True))
    out, swing = (each / total for each in product_and_swing(kept(weights), values.v[:, columns]))
    lse = np.where(empty, -np.inf, given.shift + row_max + np.log(total))

    common = _factor_out_dominant(scores, errors, total)
    highest = np.exp(scores + errors)
    moves = highest - weights
    moved = moves.sum(axis=2, keepdims=True)
    least_total = total * np.exp(-np.vecdot(weights, errors)[..., None] / total)  # By Jensen's inequality.
    additions = np.expm1((seen + rescales + 8) * precision.ADDITION)

    # A weight may vanish if it is subnormal as P. Only its rounding lifts the running maximum too high.
    floor = precision.smallest_normal(values.dtype) * highest.max(axis=2, keepdims=True, initial=0)
    floor /= unit_roundoff(values.dtype) if float32 else 1  # Or lose the bf16 terms that are subnormal.
    lift = np.minimum(precision.ADDITION * np.abs(row_max), precision.LARGEST_LIFT)
    vanishes = scores - errors < np.log(floor) + lift
    small_keys, small = values.subnormals.among(columns)
    flushed_values = kept(highest)[..., small_keys] @ np.abs(small)
    flushed_sums = (seen + rescales) * precision.FLUSHED_SUM * gain

    # A score's real error is a small part of its bound. Up to P's own rounding, it is lost in that noise.
    beyond = moves - weights * (unit_roundoff(values.dtype) + rescales * precision.HARDWARE_EXP)
    np.maximum(beyond, 0, out=beyond)
    scatter = None
    if float32 and not given.modded:  # Here the scores' errors are the noise.
        scatter = SCORE_NOISE * beyond / least_total
        beyond *= SCORE_DRIFT
    certain = np.abs(kept(weights)[..., small_keys] @ small) + precision.ALIGNED_SUBNORMAL * flushed_values
    certain += flushed_sums + np.abs(out) * beyond.sum(axis=2, keepdims=True)
    np.add(beyond, highest, out=beyond, where=vanishes)
    if beyond.any():
        certain += kept(beyond) @ values.magnitudes[:, columns]
    del beyond
    alike = np.maximum(ties(scores[keys], values.dtype), values.repeats[..., columns])
    weights /= total
    rounding = honest_rounding(
        kept(weights), alike, values.squares[:, columns], out, swing, certain / least_total, values.dtype
    )
    if scatter is not None:
        rounding = with_score_noise(rounding, scatter, kept(scatter), alike, values.squares[:, columns], out)

    # No partial sum exceeds its positive or its negative terms: (sum(p |v|) + |sum(p v)|) / 2.
    moves += highest * np.where(vanishes, 1.0, unit_roundoff(values.dtype) + additions / 2)
    error = kept(moves) @ values.magnitudes[:, columns] + flushed_values + flushed_sums
    error = (error + np.abs(out) * moved) / least_total
    error += (np.abs(out) + error) * additions
    # Whatever the weights, the output is an average of values. A bound that says no more judges nothing.
    any_average = np.abs(out) + largest * (1 + unit_roundoff(values.dtype) + 2 * additions)
    overflows = given.overflows | (np.abs(row_max) > precision.FLOAT32_MAX)
    unsure = overflows | given.in_doubt
    sums_overflow = precision.LARGEST_WEIGHT * seen * largest > precision.FLOAT32_MAX
    unbounded = unsure | sums_overflow | (~(error < any_average) & (values.largest > 0))
    bound = np.where(seen == 0, 0.0, rounding_bound(out, np.fmin(error, any_average), values.dtype))
    bound[unbounded] = np.inf
    if not values.finite:
        out = values.with_specials(out, kept(visible) > 0, columns)

    lse_error = common + np.log1p(moved / total) + additions + precision.FEW_ROUNDINGS * np.abs(given.shift)
    lse_bound = np.where(empty, 0.0, rounding_bound(lse, lse_error, DATA_TYPES["fp32"]))
    lse_bound[unsure | np.isnan(lse_bound)] = np.inf
    return (out, bound, overflows | sums_overflow), rounding, (lse[..., 0], lse_bound[..., 0], unsure[..., 0])
