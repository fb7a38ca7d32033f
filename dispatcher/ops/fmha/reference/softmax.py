"""The softmax and the second product, and how far a kernel's results may be from them.

If a kernel gets the weights p as p (1 + d), in the numerator and the denominator alike, the output moves by

    sum(p d (v - out)) / sum(p (1 + d)),

which is at most sum(p |d| (|v| + |out|)) over the smallest that the denominator can be. The rounding of P and
the additions touch only one side of the fraction, and add terms of their own.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from dispatcher.ops.fmha.reference import precision
from dispatcher.plugin import DATA_TYPES, Array, DType, rounding_bound, unit_roundoff

Bounded: TypeAlias = tuple[Array, Array]
"""Exact values, and the bound on a kernel's distance from each."""


class Values:
    """V as [heads, Sk, Dv], and what the bound needs of it."""

    def __init__(self, v: Array, dtype: DType) -> None:
        self.dtype = dtype
        self.raw = v
        finite = np.isfinite(v)
        self.tainted = ~finite.all(axis=1, keepdims=True)
        """The columns that hold NaN or an infinity."""
        self.v = np.where(finite, v, 0.0) if self.tainted.any() else v
        self.magnitudes = np.abs(self.v)
        self.largest = self.magnitudes.max(axis=1, keepdims=True, initial=0)
        flushable = precision.flushable(self.magnitudes, dtype)
        self.small_keys = np.flatnonzero(flushable.any(axis=(0, 2)))
        self.small_values = flushable[:, self.small_keys]

    def flush_error(self, weights: Array, columns: slice) -> Array:
        """What the product loses if subnormal values are read as zero."""
        part = slice(*np.searchsorted(self.small_keys, [columns.start, columns.stop]))
        error: Array = weights[..., self.small_keys[part] - columns.start] @ self.small_values[:, part]
        return error

    def taint(self, out: Array, bound: Array, visible: Array, columns: slice) -> Bounded:
        """Adds the values that are not finite. Their columns have no bound: 0 * NaN is NaN, so a row that
        does not see such a value still gets it if their tile is computed, and not if it is skipped."""
        v = self.raw[:, columns]
        for special, places in ((np.nan, np.isnan(v)), (np.inf, v == np.inf), (-np.inf, v == -np.inf)):
            out = out + np.where(visible @ places, special, 0.0)
        return out, np.where(self.tainted, np.inf, bound)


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
    scores: Array, errors: Array, sinks: Array | None, values: Values, columns: slice
) -> tuple[Bounded, Bounded]:
    """The output and the LSE of [heads, rows, columns] scores, each within `errors` of a kernel's."""
    keys = np.s_[..., : scores.shape[2]]
    visible = scores != -np.inf
    seen = np.count_nonzero(visible, axis=2, keepdims=True)
    rescales = np.minimum(seen, values.v.shape[1] // precision.MIN_TILE_KEYS + 1)
    if sinks is not None:  # A sink is one more key, whose value is zero.
        scores = np.concatenate([scores, sinks[..., None]], axis=2)
        errors = np.pad(errors, ((0, 0), (0, 0), (0, 1)))

    top = scores.max(axis=2, keepdims=True, initial=-np.inf)
    empty = top == -np.inf
    top[empty] = 0
    scores -= top
    errors += precision.FEW_ROUNDINGS * (2 * np.abs(top) + precision.MAX_LOG_SUM - scores)
    errors += precision.POLYNOMIAL_EXP + rescales * precision.HARDWARE_EXP
    np.copyto(errors, 0.0, where=scores == -np.inf)

    weights = np.exp(scores)
    total = np.where(empty, 1.0, weights.sum(axis=2, keepdims=True))
    out = weights[keys] @ values.v[:, columns] / total
    lse = np.where(empty, -np.inf, top + np.log(total))

    common = _factor_out_dominant(scores, errors, total)
    highest = np.exp(scores + errors)
    moves = highest - weights
    moved = moves.sum(axis=2, keepdims=True)
    least_total = total * np.exp(-np.vecdot(weights, errors)[..., None] / total)  # By Jensen's inequality.
    additions = np.expm1((seen + rescales + 8) * precision.ADDITION)

    # A weight may vanish if it is subnormal as P. Only its rounding lifts the running maximum too high.
    floor = precision.smallest_normal(values.dtype) * highest.max(axis=2, keepdims=True, initial=0)
    vanishes = scores - errors < np.log(floor) + precision.ADDITION * np.abs(top)
    # No partial sum exceeds its positive or its negative terms: (sum(p |v|) + |sum(p v)|) / 2.
    moves += highest * np.where(vanishes, 1.0, unit_roundoff(values.dtype) + additions / 2)
    error = moves[keys] @ values.magnitudes[:, columns] + values.flush_error(highest, columns)
    error = (error + np.abs(out) * moved) / least_total
    error += (np.abs(out) + error) * additions
    # Whatever the weights, the output is an average of values.
    error = np.fmin(error, np.abs(out) + values.largest * (1 + unit_roundoff(values.dtype) + 2 * additions))
    bound = np.where(seen == 0, 0.0, rounding_bound(out, error, values.dtype))
    if values.tainted.any():
        out, bound = values.taint(out, bound, visible, columns)

    lse_error = common + np.log1p(moved / total) + additions
    lse_bound = np.where(empty, 0.0, rounding_bound(lse, lse_error, DATA_TYPES["fp32"]))
    return (out, bound), (lse[..., 0], lse_bound[..., 0])
