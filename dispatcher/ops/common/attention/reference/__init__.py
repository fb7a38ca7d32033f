"""Attention in float64, a block of rows at a time, with a bound and a likely error for each element."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.ops.common.attention.reference.scores import Keys, modified_scores
from dispatcher.ops.common.attention.reference.selection import BLOCK_ELEMENTS, all_rows, sampled_rows
from dispatcher.ops.common.attention.reference.softmax import Values, attend
from dispatcher.ops.common.attention.reference.tensors import ReferenceInputs
from dispatcher.ops.common.attention.sequences import key_range
from dispatcher.plugin import Expected, Sample


def expected(call: AttentionCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    return expected_of(ReferenceInputs(call, inputs), sample)


def expected_of(tensors: ReferenceInputs, sample: Sample | None) -> Iterator[Expected]:
    call = tensors.call
    dtype = call.config.dtype
    for heads, blocks in all_rows(tensors) if sample is None else sampled_rows(tensors, sample):
        with np.errstate(all="ignore"):
            keys = Keys(tensors.keys("k", heads), dtype)
            values = Values(tensors.keys("v", heads), dtype)
        for rows in blocks:
            first, end = key_range(call.config, rows.i, heads.seqlen_q, heads.seqlen_k)
            columns = slice(int(first.min()), int(end.max()))
            with np.errstate(all="ignore"):
                scores = modified_scores(tensors, rows, keys, columns)
                sinks = tensors.of_heads("sinks", rows) if "sinks" in call.arguments else None
                out, rounding, lse = attend(scores, sinks, values, columns, tensors.dropout(rows, columns))
            yield Expected("out", tensors.row_index(rows), *out, rounding=rounding)
            if call.config.lse:
                yield Expected("lse", tensors.lse_index(rows), *lse, scale=1)
    if tensors.packed:
        yield from _spare_tokens(call, tensors.used_tokens)


def _spare_tokens(call: AttentionCall, used: int) -> Iterator[Expected]:
    """Those after the last sequence are as rows that see no key."""
    tokens, heads, hdim = call.outputs["out"].shape
    step, zero = max(BLOCK_ELEMENTS // max(heads * hdim, 1), 1), np.zeros(())
    for start in range(used, tokens, step):
        yield Expected("out", np.s_[start : start + step, :], zero, zero)
    if call.config.lse:
        yield Expected("lse", np.s_[:, used:], np.array(-np.inf), zero)
