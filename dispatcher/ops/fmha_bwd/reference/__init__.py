"""Attention's gradients in float64, with a bound and a likely error for each element."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.reference.selection import all_rows, sampled_rows
from dispatcher.ops.common.attention.sequences import key_range
from dispatcher.ops.fmha_bwd.problem import BackwardCall
from dispatcher.ops.fmha_bwd.reference.keys import expected_of_keys
from dispatcher.ops.fmha_bwd.reference.modifiers import expected_of_bias, expected_of_sinks
from dispatcher.ops.fmha_bwd.reference.sums import Factors
from dispatcher.ops.fmha_bwd.reference.terms import BackwardInputs, HeadKeys
from dispatcher.plugin import Expected, Sample


def expected(call: BackwardCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    tensors = BackwardInputs(call, inputs)
    streams = [_expected_of_queries(tensors, sample), expected_of_keys(tensors, sample)]
    streams += [expected_of_bias(tensors, sample)] if call.config.bias_grad else []
    streams += [expected_of_sinks(tensors)] if call.config.sinks_grad else []
    for stream in streams:
        while True:
            with np.errstate(all="ignore"):  # Not around the yield, where it would hold for the caller.
                part = next(stream, None)
            if part is None:
                break
            yield part


def _expected_of_queries(tensors: BackwardInputs, sample: Sample | None) -> Iterator[Expected]:
    config = tensors.call.config
    if sample:
        sample = replace(sample, suspects={"out": sample.suspects.get("dq", np.zeros(0))})
    for heads, blocks in all_rows(tensors) if sample is None else sampled_rows(tensors, sample):
        keys = HeadKeys(tensors, heads)
        k = Factors(keys.k.k, config)
        k.largest += 0 * keys.v.largest  # A hidden value that is not finite spoils dQ too.
        for rows in blocks:
            first, end = key_range(config, rows.i, heads.seqlen_q, heads.seqlen_k)
            columns = slice(int(first.min()), int(end.max()))
            terms = keys.terms(rows, columns)
            yield k.weighted(
                "dq", tensors.row_index(rows), terms.of_product, columns, tensors.scale, terms.cancelled
            )
    if tensors.packed:
        yield Expected("dq", np.s_[tensors.used_tokens :, :], np.zeros(()), np.zeros(()))
