"""The least work that an attention call needs, and what it costs the host. The rates are measured."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.common.attention.sequences import Lengths, key_range
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.plugin import Array, Work

MIN_BLOCK_ROWS = 32
"""Of the reference. With fewer, the matrix products wait for memory."""
SECONDS_PER_BLOCK = 5e-4


def reference_seconds(problem: FmhaProblem, pairs: Any, rows: Any) -> Any:
    """The reference's time on one core, for so many query-key pairs and so many rows of Q and of K."""
    both_sizes = problem.hdim_q + problem.hdim_v
    return pairs * (8e-8 + both_sizes * 5e-10) + rows * both_sizes * 2.5e-8


def emulator_seconds(
    config: FmhaKernelConfig, pairs: float, queries: float, keys: float, heads: int
) -> float:
    """For so many visible pairs, rows of Q, rows of K, and KV heads in all sequences.

    Whole tiles are computed: a query meets keys beyond its range, and a key meets at least 16 queries.
    """
    computed = max(pairs + 100 * queries, 16 * keys, 1000 * min(heads, queries))
    return computed * (6e-8 + (config.hdim_q + config.hdim_v) * 1.7e-9)


def working_bytes(config: FmhaKernelConfig, lengths: Lengths, nhead_q: int, nhead_k: int) -> int:
    """The reference holds one head's K and V several times in float64, and a block of rows of scores."""
    rows = int(lengths.q.max(initial=0)) * nhead_q // max(nhead_k, 1)
    if not rows:
        return 0
    per_score = 64 if config.score_mod is None and config.mask_mod is None else 224
    per_key = 24 * (config.hdim_q + config.hdim_v) + per_score * min(rows, MIN_BLOCK_ROWS)
    return per_key * int(lengths.k.max(initial=0)) + 40 * rows + 100 * lengths.q.size * nhead_k


def even_lengths(call: FmhaCall) -> Lengths:
    """The lengths as far as the shapes tell: packed sequences are equally long, and a cache is full."""
    problem = call.problem

    def share(tokens: int, offsets: str) -> Array:
        if offsets not in call.arguments:
            return np.full(problem.batch, tokens, np.int64)
        return np.diff(np.arange(problem.batch + 1) * tokens // max(problem.batch, 1))

    return Lengths(share(problem.seqlen_q, "cu_seqlens_q"), share(problem.seqlen_k, "cu_seqlens_k"))


def count_work(call: FmhaCall, lengths: Lengths) -> Work:
    """Counts the pairs and keys that the mask, the window and the lengths leave visible."""
    config, problem = call.config, call.problem
    pairs = keys = 0
    shapes = Counter(zip(lengths.q.tolist(), lengths.k.tolist(), strict=True))
    for (seqlen_q, seqlen_k), count in shapes.items():
        if seqlen_q:
            first, end = key_range(config, np.arange(seqlen_q), seqlen_q, seqlen_k)
            pairs += count * problem.nhead_q * int((end - first).sum())
            keys += count * problem.nhead_k * int(end[-1] - first[0])
    both_sizes = problem.hdim_q + problem.hdim_v
    flops = 2 * pairs * both_sizes
    moved = keys * both_sizes * config.dtype.itemsize + call.arguments["q"].nbytes
    moved += sum(output.nbytes for output in call.outputs.values())
    if (bias := call.arguments.get("bias")) is not None:
        stored = np.prod([size for size, stride in zip(bias.shape, bias.strides, strict=True) if stride])
        moved += min(int(stored), pairs) * bias.dtype.itemsize
    queries = problem.nhead_q * int(lengths.q.sum())
    return Work(
        flops,
        moved,
        reference_seconds(problem, pairs, keys + queries) + len(shapes) * SECONDS_PER_BLOCK,
        emulator_seconds(config, pairs, queries, keys, problem.batch * problem.nhead_k),
        working_bytes(config, lengths, problem.nhead_q, problem.nhead_k),
    )
