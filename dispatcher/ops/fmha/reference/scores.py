"""The scores that enter the softmax, and how far a kernel's may be from them."""

from __future__ import annotations

import numpy as np

from dispatcher.ops.fmha.mods import mask_function, score_function
from dispatcher.ops.fmha.reference import precision
from dispatcher.ops.fmha.reference.tensors import Rows, Tensors
from dispatcher.ops.fmha.sequences import diagonal, key_range
from dispatcher.plugin import Array, DType

_ALIBI_SLACK = 64
"""A kernel may add up a distance from that of a tile's corner and an offset within the tile."""


class Keys:
    """K as [heads, Sk, D], and what the bound needs of it."""

    def __init__(self, k: Array, dtype: DType) -> None:
        self.dtype = dtype
        self.k = k
        self.magnitudes = np.abs(k)
        self.flushable = precision.flushable(self.magnitudes, dtype).sum(axis=2)

    def products(self, q: Array, scale: float, columns: slice) -> tuple[Array, Array]:
        """`scale * q k`, and the bound on its error."""
        magnitudes = np.abs(q)
        lost = (q.shape[2] + 4) * precision.ADDITION * magnitudes + precision.flushable(
            magnitudes, self.dtype
        )
        errors = (abs(scale) * lost) @ self.magnitudes[:, columns].mT
        errors += abs(scale) * magnitudes.max(axis=2, keepdims=True) * self.flushable[:, None, columns]
        return q @ self.k[:, columns].mT * scale, errors


def modified_scores(tensors: Tensors, rows: Rows, keys: Keys, columns: slice) -> tuple[Array, Array]:
    """Scores and their errors as [heads, rows, columns]. A hidden key has a score of -inf."""
    call, heads = tensors.call, rows.heads
    config = call.config
    scale = float(call.arguments.get("scale", call.problem.scale))
    scores, errors = keys.products(tensors.queries(rows), scale, columns)
    i, j = rows.i[..., None], np.arange(columns.start, columns.stop)
    indices, exact = (heads.b[..., None], rows.h[..., None], i, j), (0.0,) * 4
    first, end = key_range(config, i, heads.seqlen_q, heads.seqlen_k)
    visible = (first <= j) & (j < end)

    if config.softcap is not None:
        scores = config.softcap * np.tanh(scores / config.softcap)
        reach = np.minimum(precision.LARGEST_PLAIN_CAP + 8 * np.abs(scores), config.softcap)
        errors = np.fmin(errors, 2 * config.softcap) + precision.TANH * reach
    if "bias" in call.arguments:
        bias = tensors.bias(rows, columns)
        if bias.dtype == bool:
            visible = visible & bias
        else:
            bias = bias.astype(np.float64)
            scores += bias
            errors += precision.FEW_ROUNDINGS * np.abs(bias)
    if "alibi_slopes" in call.arguments:
        slopes = tensors.slopes(rows)[..., None]
        distance = np.abs(i + diagonal(config, heads.seqlen_q, heads.seqlen_k) - j)
        scores -= slopes * distance
        errors += precision.FEW_ROUNDINGS * np.abs(slopes) * (distance + _ALIBI_SLACK)
    if (score_mod := score_function(config)) is not None:
        modified = score_mod.evaluate((scores, *indices), (errors, *exact))
        scores, errors = (part.copy() for part in modified)
    if (mask_mod := mask_function(config)) is not None:
        shown, in_doubt = mask_mod.evaluate(indices, exact)
        if in_doubt.any():  # A comparison of floats too close to call: the row may have any weights.
            np.copyto(errors, np.inf, where=(visible & (in_doubt > 0)).any(axis=2, keepdims=True))
        visible = visible & shown
    np.copyto(scores, -np.inf, where=~visible)
    return scores, errors
