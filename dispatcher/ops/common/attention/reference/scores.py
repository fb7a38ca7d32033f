"""The scores that enter the softmax, and how far a kernel's may be from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from dispatcher.ops.common.attention.mods import mask_function, score_function
from dispatcher.ops.common.attention.reference import precision
from dispatcher.ops.common.attention.reference.tensors import ReferenceInputs, Rows
from dispatcher.ops.common.attention.sequences import diagonal, key_range
from dispatcher.plugin import Array, DType

Stage: TypeAlias = Literal["after softcap", "before score_mod"]

_ALIBI_SLACK = 64
"""A kernel may add up a distance from that of a tile's corner and an offset within the tile."""
_ABSORBED = 2.0**-55
"""A term that is so much smaller than another changes their sum in no precision."""


@dataclass(frozen=True)
class Scores:
    """Of some rows, as [heads, rows, columns]. A hidden key has a score of -inf."""

    values: Array
    errors: Array
    shift: Array | float
    """What was taken off all the scores of a row, which only its LSE shows."""
    overflows: Array
    """[heads, rows, 1]: float32 may not hold one of the row's scores."""
    in_doubt: Array | bool
    """Likewise: `mask_mod` is too close to call for one of them."""
    modded: bool
    """By `score_mod`, where one rounding may use up most of the error."""


class Keys:
    """K as [heads, Sk, D], and what the bound needs of it."""

    def __init__(self, k: Array, dtype: DType) -> None:
        self.dtype = dtype
        self.k = k
        self.magnitudes = np.abs(k)
        self.largest = self.magnitudes.max(initial=0)
        self.subnormals = precision.Subnormals(k, self.magnitudes, dtype)

    def products(self, q: Array, scale: float, columns: slice) -> tuple[Array, Array]:
        """`scale * q k`, and the bound on its error, which is infinite where a sum may overflow."""
        magnitudes = np.abs(q)
        lost = (q.shape[2] + 4) * precision.ADDITION * magnitudes + precision.flushable(
            magnitudes, self.dtype
        )
        errors = (abs(scale) * lost) @ self.magnitudes[:, columns].mT
        keys, small = self.subnormals.among(columns)
        if keys.size:
            aligned = precision.ALIGNED_SUBNORMAL * magnitudes @ np.abs(small).mT
            errors[..., keys] += abs(scale) * (np.abs(q @ small.mT) + aligned)
        errors += abs(scale) * q.shape[2] * precision.FLUSHED_SUM
        if self.dtype == np.float32:  # As a sum of bf16 terms, a value may lose those that are subnormal.
            sizes = magnitudes.sum(axis=2, keepdims=True) + self.magnitudes[:, None, columns].sum(axis=3)
            errors += abs(scale) * precision.FLUSHED_SUM * sizes
        room = precision.FLOAT32_MAX / max(1, 2 * abs(scale))  # The change to base 2 is one more factor.
        if not magnitudes.sum(axis=2).max(initial=0) * self.largest < room:
            errors[magnitudes @ self.magnitudes[:, columns].mT > room] = np.inf
        return q @ self.k[:, columns].mT * scale, errors


def modified_scores(
    tensors: ReferenceInputs,
    rows: Rows,
    keys: Keys,
    columns: slice,
    watch: Callable[[Stage, Array, Array], None] = lambda *_: None,
) -> Scores:
    """`watch` is shown the scores and their errors at each stage that has a derivative of its own."""
    call, heads = tensors.call, rows.heads
    config = call.config
    scale = float(tensors.inputs.get("scale", call.problem.scale))
    scores, errors = keys.products(tensors.queries(rows), scale, columns)
    i, j = rows.i[..., None], np.arange(columns.start, columns.stop)
    indices, exact = (heads.b[..., None], rows.h[..., None], i, j), (0.0,) * 4
    first, end = key_range(config, i, heads.seqlen_q, heads.seqlen_k)
    visible = (first <= j) & (j < end)
    absorbed = None

    if config.softcap is not None:
        scores = config.softcap * np.tanh(scores / config.softcap)
        plain = 0 if config.data_type == "fp32" else precision.LARGEST_PLAIN_CAP
        reach = np.minimum(plain + 8 * np.abs(scores), config.softcap)
        np.fmin(errors, 2 * config.softcap, out=errors, where=errors != np.inf)
        errors += precision.TANH * reach
        watch("after softcap", scores, errors)
    if "bias" in call.arguments:
        bias = tensors.bias(rows, columns)
        if bias.dtype == bool:
            visible = visible & bias
        else:
            bias = bias.astype(np.float64)
            if config.score_mod is None and not {"alibi_slopes", "sinks"} & call.arguments.keys():
                absorbed = np.abs(scores) + errors <= np.abs(bias) * _ABSORBED
            scores = np.where(bias == -np.inf, -np.inf, scores + bias)  # It hides a NaN too.
            errors += precision.FEW_ROUNDINGS * np.abs(bias)
    if "alibi_slopes" in call.arguments:
        slopes = tensors.of_heads("alibi_slopes", rows)[..., None]
        distance = np.abs(i + diagonal(config, heads.seqlen_q, heads.seqlen_k) - j)
        scores -= slopes * distance
        errors += precision.FEW_ROUNDINGS * np.abs(slopes) * (distance + _ALIBI_SLACK)
    if (score_mod := score_function(config, call.arguments)) is not None:
        watch("before score_mod", scores, errors)
        modified = score_mod.evaluate((scores, *indices), (errors, *exact), tensors.of_mods)
        scores, errors = (part.copy() for part in modified)
    in_doubt: Array | bool = False
    if (mask_mod := mask_function(config, call.arguments)) is not None:
        shown, doubt = mask_mod.evaluate(indices, exact, tensors.of_mods)
        in_doubt = np.asarray((visible & (doubt > 0)).any(axis=2, keepdims=True))
        visible = visible & shown
    np.copyto(scores, -np.inf, where=~visible)
    overflows = ((scores != -np.inf) & (errors == np.inf)).any(axis=2, keepdims=True)
    shift = 0.0 if absorbed is None else _factor_out_bias(scores, errors, absorbed)
    return Scores(scores, errors, shift, overflows, in_doubt, score_mod is not None)


def _factor_out_bias(scores: Array, errors: Array, absorbed: Array) -> Array:
    """Where a row's highest scores are nothing but one huge bias, takes that off the row, and returns it.

    Those keys tie in any kernel, as when a mask of the dtype's minimum hides all of a row.
    """
    row_max = scores.max(axis=2, keepdims=True, initial=-np.inf)
    tied = absorbed & (scores == row_max) & np.isfinite(row_max)
    shift = np.where(tied.any(axis=2, keepdims=True), row_max, 0.0)
    scores -= shift
    errors += precision.FEW_ROUNDINGS * np.abs(shift)
    errors[tied] = 0
    return shift
