"""The sequences of a call, from the data of its index tensors, and the checks of that data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.arguments import ambiguous_causal
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.attention.problem import AttentionCall
from dispatcher.plugin import Array, expect_within


def starts(lengths: Array) -> Array:
    """Where each sequence begins, if they are packed."""
    offsets: Array = np.cumsum(lengths) - lengths
    return offsets


@dataclass(frozen=True)
class Lengths:
    """The number of queries and of keys in each sequence, as int64."""

    q: Array
    k: Array

    @cached_property
    def q_starts(self) -> Array:
        return starts(self.q)

    @cached_property
    def k_starts(self) -> Array:
        return starts(self.k)


def lengths_of(call: AttentionCall, inputs: Mapping[str, Any]) -> Lengths:
    """Raises `InputError` for an offset or a length that points outside its tensor."""
    problem = call.problem
    queries = np.full(problem.batch, problem.seqlen_q, np.int64)
    keys = np.full(problem.batch, problem.seqlen_k, np.int64)
    if "cu_seqlens_q" in call.arguments:
        queries = packed_lengths(inputs, "q", problem.seqlen_q)
    if "cu_seqlens_k" in call.arguments:
        keys = packed_lengths(inputs, "k", problem.seqlen_k)
    if "seqlens_k" in call.arguments:
        keys = inputs["seqlens_k"].astype(np.int64)
        expect_within("seqlens_k", keys, 0, problem.seqlen_k, "the room for keys in a sequence")
    return Lengths(queries, keys)


def check_lengths(call: AttentionCall, inputs: Mapping[str, Any]) -> None:
    """Every check that needs the data of an index tensor."""
    arguments = call.arguments
    if not {"cu_seqlens_q", "seqlens_k"} & arguments.keys():
        return
    lengths = lengths_of(call, inputs)
    if "block_table" in arguments:
        table = inputs["block_table"]
        pages, page_size = arguments["k"].shape[:2]
        first, end = live_keys(call.config, lengths.q[:, None], lengths.k[:, None])
        page_starts = np.arange(table.shape[1]) * page_size
        in_use = np.maximum(page_starts, first) < np.minimum(page_starts + page_size, end)
        expect_within("block_table", table, 0, pages - 1, "the pages of k", where=in_use)
    longest = (int(lengths.q.max(initial=0)), int(lengths.k.max(initial=0)))
    for name, length in zip(("max_seqlen_q", "max_seqlen_k"), longest, strict=True):
        if arguments.get(name, length) < length:
            raise InputError(f"{name} is {arguments[name]}; expected at least {length}, the longest sequence")
    if "bias" in arguments:
        shape = arguments["bias"].shape
        if any(size != 1 and size < length for size, length in zip(shape[::-1], longest[::-1], strict=False)):
            raise InputError(
                f"bias has shape {shape}; expected last axes that cover the longest sequences, of "
                f"{longest[0]} queries and {longest[1]} keys"
            )
    if call.config.mask == "causal" and (unequal := np.flatnonzero(lengths.q != lengths.k)).size:
        b = unequal[0]
        raise ambiguous_causal(f"sequence {b} has {lengths.q[b]} queries and {lengths.k[b]} keys")


def diagonal(config: AttentionConfig, seqlen_q: Array | int, seqlen_k: Array | int) -> Array | int:
    """The key on the diagonal of query 0, for the mask, the window and ALiBi."""
    return 0 if config.mask == "top_left" else seqlen_k - seqlen_q


def key_range(
    config: AttentionConfig, rows: Array, seqlen_q: Array | int, seqlen_k: Array | int
) -> tuple[Array, Array]:
    """For each query in `rows`, the first key that the mask and the window show it, and the end of those."""
    first, end = np.zeros_like(rows), np.full_like(rows, seqlen_k)
    if config.mask != "no":
        centre = rows + diagonal(config, seqlen_q, seqlen_k)
        end = np.clip(centre + (config.window_right or 0) + 1, 0, seqlen_k)
        if config.window_left is not None:
            first = np.clip(centre - config.window_left, 0, end)
    return first, end


def visible_pairs(config: AttentionConfig, seqlen_q: Array, seqlen_k: Array) -> Array:
    """For each sequence, the sizes of its queries' `key_range` summed, as float64."""

    def keys_before(offset: Array | int) -> Array:
        """The sum of clip(i + offset, 0, seqlen_k) over the queries i."""
        low, high = (np.clip(edge - offset, 0, seqlen_q).astype(np.float64) for edge in (0, seqlen_k))
        total: Array = (high - low) * (offset + (low + high - 1) / 2) + (seqlen_q - high) * seqlen_k
        return total

    centre, left = diagonal(config, seqlen_q, seqlen_k), config.window_left
    seen = keys_before(seqlen_k if config.mask == "no" else centre + (config.window_right or 0) + 1)
    return seen if left is None else seen - keys_before(centre - left)


def live_keys(config: AttentionConfig, seqlen_q: Array, seqlen_k: Array) -> tuple[Array, Array]:
    """For each sequence, the first key that any of its queries sees, and the end of those."""
    first, _ = key_range(config, np.zeros_like(seqlen_q), seqlen_q, seqlen_k)
    _, end = key_range(config, seqlen_q - 1, seqlen_q, seqlen_k)
    return first, np.where(seqlen_q > 0, end, 0)


def packed_lengths(inputs: Mapping[str, Any], tensor: str, tokens: int) -> Array:
    name = f"cu_seqlens_{tensor}"
    offsets = inputs[name].astype(np.int64)
    if offsets[0] != 0 or offsets[-1] > tokens:
        raise InputError(
            f"{name} runs from {offsets[0]} to {offsets[-1]}; "
            f"expected 0 to at most {tokens}, the tokens of {tensor}"
        )
    lengths: Array = np.diff(offsets)
    if (falls := np.flatnonzero(lengths < 0)).size:
        b = falls[0]
        raise InputError(
            f"{name}[{b + 1}] is {offsets[b + 1]}; expected at least {offsets[b]}, the one before"
        )
    return lengths
