"""Attention's gradients in float64, with a bound and a likely error for each element."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.reference.selection import all_rows, sampled_rows
from dispatcher.ops.common.attention.reference.tensors import Heads, Rows
from dispatcher.ops.common.attention.sequences import key_range
from dispatcher.ops.fmha_bwd.problem import BackwardCall
from dispatcher.ops.fmha_bwd.reference.keys import all_keys, expected_of_keys, sampled_keys, unused_keys
from dispatcher.ops.fmha_bwd.reference.modifiers import expected_of_bias, expected_of_sinks
from dispatcher.ops.fmha_bwd.reference.sums import Factors
from dispatcher.ops.fmha_bwd.reference.terms import BackwardInputs, HeadKeys
from dispatcher.plugin import Expected, Sample

_THREADS = 8
"""Each holds several float64 copies of one head."""


def expected(call: BackwardCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    tensors = BackwardInputs(call, inputs)
    if sample is None:
        rows, keys = all_rows(tensors), all_keys(tensors)
    else:
        rows = sampled_rows(
            tensors, replace(sample, suspects={"out": sample.suspects.get("dq", np.zeros(0))})
        )
        keys = sampled_keys(tensors, sample)
    of_heads = chain(
        (_quietly(_expected_of_queries(tensors, *each)) for each in rows),
        (_quietly(expected_of_keys(tensors, *each)) for each in keys),
    )
    if sample is None:
        yield from chain.from_iterable(of_heads)
    else:  # A single key takes all the queries of its head, so even a sample is seconds of work.
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from chain.from_iterable(pool.map(list, of_heads))
    if tensors.packed:
        yield Expected("dq", np.s_[tensors.used_tokens :, :], np.zeros(()), np.zeros(()))
    yield from unused_keys(tensors)
    if call.config.bias_grad:
        yield from _quietly(expected_of_bias(tensors, sample))
    if call.config.sinks_grad:
        yield from _quietly(expected_of_sinks(tensors))


def _quietly(parts: Iterator[Expected]) -> Iterator[Expected]:
    while True:
        with np.errstate(all="ignore"):  # Not around the yield, where it would hold for the caller.
            part = next(parts, None)
        if part is None:
            return
        yield part


def _expected_of_queries(tensors: BackwardInputs, heads: Heads, blocks: Iterator[Rows]) -> Iterator[Expected]:
    config, keys = tensors.call.config, HeadKeys(tensors, heads)
    k = Factors(keys.k.k, config)
    k.largest += 0 * keys.v.largest  # A hidden value that is not finite spoils dQ too.
    for rows in blocks:
        first, end = key_range(config, rows.i, heads.seqlen_q, heads.seqlen_k)
        columns = slice(int(first.min()), int(end.max()))
        terms = keys.terms(rows, columns)
        yield k.weighted(
            "dq", tensors.row_index(rows), terms.of_product, columns, tensors.scale, terms.cancelled
        )
