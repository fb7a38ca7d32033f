"""The least work that an attention call needs."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.problem import AttentionCall, FmhaProblem
from dispatcher.ops.common.attention.sequences import Lengths, live_keys, visible_pairs
from dispatcher.plugin import Array, Work

MIN_BLOCK_ROWS = 32
"""Of the reference. With fewer, the matrix products wait for memory."""


def pair_work(problem: FmhaProblem, pairs: Any, rows: Any, parts: int) -> Work:
    """Of so many query-key pairs, each with a score and a weight, and so many rows of Q and of K."""
    both_sizes = problem.hdim_q + problem.hdim_v
    return Work(2 * pairs * both_sizes, 0, values=2 * pairs + rows * both_sizes, parts=parts)


def even_lengths(call: AttentionCall) -> Lengths:
    """The lengths as far as the shapes tell: packed sequences are equally long, and a cache is full."""
    problem = call.problem

    def share(tokens: int, offsets: str) -> Array:
        if offsets not in call.arguments:
            return np.full(problem.batch, tokens, np.int64)
        return np.diff(np.arange(problem.batch + 1) * tokens // max(problem.batch, 1))

    return Lengths(share(problem.seqlen_q, "cu_seqlens_q"), share(problem.seqlen_k, "cu_seqlens_k"))


def count_work(call: AttentionCall, lengths: Lengths) -> Work:
    """Counts the pairs and keys that the mask, the window and the lengths leave visible."""
    config, problem = call.config, call.problem
    both_sizes = problem.hdim_q + problem.hdim_v
    first, end = live_keys(config, lengths.q, lengths.k)
    pairs = problem.nhead_q * int(visible_pairs(config, lengths.q, lengths.k).sum())
    keys = problem.nhead_k * int(np.where(lengths.q, end - first, 0).sum())
    moved = keys * both_sizes * config.kv_dtype.itemsize + call.arguments["q"].nbytes
    moved += sum(output.nbytes for output in call.outputs.values())
    if (bias := call.arguments.get("bias")) is not None:
        stored = math.prod(size for size, stride in zip(bias.shape, bias.strides, strict=True) if stride)
        moved += min(stored, pairs) * bias.dtype.itemsize
    # The reference holds one head's K and V, and a block of scores and weights. Mods add their own values.
    rows = int(lengths.q.max(initial=0)) * problem.nhead_q // max(problem.nhead_k, 1)
    per_pair = 2 if config.score_mod is None and config.mask_mod is None else 5
    per_key = both_sizes + per_pair * min(rows, MIN_BLOCK_ROWS)
    held = per_key * int(lengths.k.max(initial=0)) + rows + 2 * problem.batch * problem.nhead_k if rows else 0
    shapes = np.unique(lengths.q << 32 | lengths.k).size
    work = pair_work(problem, pairs, keys + problem.nhead_q * int(lengths.q.sum()), shapes)
    return replace(work, bytes=moved, held=held)
