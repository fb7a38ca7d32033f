"""The least work that an attention call needs."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from dispatcher.ops.fmha.problem import FmhaCall, FmhaProblem
from dispatcher.ops.fmha.sequences import Lengths, key_range
from dispatcher.plugin import Array, Work


def reference_seconds(problem: FmhaProblem, pairs: Any, rows: Any) -> Any:
    """The reference's time on one core, for so many query-key pairs and so many rows of Q and of K."""
    both_sizes = problem.hdim_q + problem.hdim_v
    return pairs * (4e-8 + both_sizes * 1.5e-10) + rows * both_sizes * 1.5e-8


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
    for (seqlen_q, seqlen_k), count in Counter(
        zip(lengths.q.tolist(), lengths.k.tolist(), strict=True)
    ).items():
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
    rows = keys + problem.nhead_q * int(lengths.q.sum())
    return Work(flops, moved, reference_seconds(problem, pairs, rows))
