"""Chooses the rows that the reference computes, and cuts them into blocks of a modest size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from dispatcher.ops.common.attention.reference.tensors import Heads, ReferenceInputs, Rows
from dispatcher.ops.common.attention.work import MIN_BLOCK_ROWS, pair_work
from dispatcher.plugin import Array, Sample

BLOCK_ELEMENTS = 2**16
"""Of the arrays of one block, which then stay in the processor's cache."""
SAMPLE_SECONDS, SCREENED_SECONDS = 1.0, 0.25
SAMPLE_ROWS = 96
"""For each KV head, about."""

Selection: TypeAlias = Iterator[tuple[Heads, Iterator[Rows]]]
# Here a KV head is the number `b * nhead_k + h`, and its rows are `i * group + member of the group`.


def all_rows(tensors: ReferenceInputs) -> Selection:
    for heads in gather(tensors, live_heads(tensors), np.inf):
        yield heads, _blocks(tensors, heads, np.arange(heads.seqlen_q * tensors.group))


def sampled_rows(tensors: ReferenceInputs, sample: Sample) -> Selection:
    """The rows that hold a suspect, and many rows of as many heads as take about `SAMPLE_SECONDS`.

    Unless a screen has seen them, every other head gives its last row and a random one.
    """
    drawn = np.zeros(0, np.int64) if sample.only_suspects else _draw_heads(tensors, sample)
    suspects = _suspects(tensors, sample)
    for head, rows in suspects.items():
        (heads,) = gather(tensors, np.array([head]), SAMPLE_ROWS)
        more = (_draw_rows if head in drawn else _two_rows)(tensors, heads, sample)
        yield heads, _blocks(tensors, heads, np.union1d(rows, more))
    done = np.array(list(suspects), np.int64)
    for heads in gather(tensors, np.setdiff1d(drawn, done), SAMPLE_ROWS):
        yield heads, _blocks(tensors, heads, _draw_rows(tensors, heads, sample))
    if not sample.screened:
        others = np.setdiff1d(live_heads(tensors), np.union1d(drawn, done))
        for heads in gather(tensors, others, 2 * tensors.group):
            yield heads, _blocks(tensors, heads, _two_rows(tensors, heads, sample))


def live_heads(tensors: ReferenceInputs) -> Array:
    """Those with any query."""
    return np.flatnonzero(np.repeat(tensors.lengths.q * tensors.group > 0, tensors.call.problem.nhead_k))


def _suspects(tensors: ReferenceInputs, sample: Sample) -> dict[int, list[int]]:
    rows = defaultdict(list)
    for output, indices in sample.suspects.items():
        if len(indices):
            b, h, i = tensors.locate(output, indices)
            heads = b * tensors.call.problem.nhead_k + h // tensors.group
            found = np.unique(np.stack([heads, i * tensors.group + h % tensors.group], axis=1), axis=0)
            for head, row in found.tolist():
                rows[head].append(row)
    return rows


def _draw_heads(tensors: ReferenceInputs, sample: Sample) -> Array:
    """The first, the last, one of the longest sequence, and random ones."""
    problem, live = tensors.call.problem, live_heads(tensors)
    if not live.size:
        return live
    keys = tensors.lengths.k[live // problem.nhead_k]
    rows = np.minimum(tensors.lengths.q[live // problem.nhead_k] * tensors.group, SAMPLE_ROWS)
    # Sequences of unequal lengths share no block.
    parts = bool(np.ptp(tensors.lengths.q) or np.ptp(tensors.lengths.k))
    seconds = np.asarray(pair_work(problem, rows * keys, rows + keys, parts).reference_seconds)
    always = [0, live.size - 1, int(keys.argmax()), int(sample.rng.integers(live.size))]
    order = np.concatenate([np.unique(always), sample.rng.permutation(live.size)])
    budget = SCREENED_SECONDS if sample.screened else SAMPLE_SECONDS
    count = max(np.searchsorted(np.cumsum(seconds[order]), budget), len(set(always)))
    chosen: Array = live[order[:count]]
    return chosen


def _draw_rows(tensors: ReferenceInputs, heads: Heads, sample: Sample) -> Array:
    group, problem = tensors.group, tensors.call.problem
    # The tests across rows need many, even of a lone head.
    positions = sample.rows(heads.seqlen_q, max(SAMPLE_ROWS // (problem.batch * problem.nhead_q), 32))
    rows: Array = (positions[:, None] * group + np.arange(group)).ravel()
    if rows.size <= SAMPLE_ROWS:
        return rows
    each_position = positions * group + sample.rng.integers(0, group, positions.size)
    more = sample.rng.choice(rows, max(SAMPLE_ROWS - positions.size, 0), replace=False)
    each_head = _two_rows(tensors, heads, sample)
    return np.unique(np.concatenate([rows[:1], each_position, more, each_head]))


def _two_rows(tensors: ReferenceInputs, heads: Heads, sample: Sample) -> Array:
    positions = np.unique([sample.rng.integers(heads.seqlen_q), heads.seqlen_q - 1])
    rows: Array = (positions[:, None] * tensors.group + np.arange(tensors.group)).ravel()
    return rows


def gather(tensors: ReferenceInputs, numbers: Array, most_rows: float) -> Iterable[Heads]:
    """Joins small heads of equal lengths, as many as fill a block."""
    problem, lengths = tensors.call.problem, tensors.lengths
    b, h = np.divmod(numbers, max(problem.nhead_k, 1))
    shapes = lengths.q[b] << 32 | lengths.k[b]
    order = np.argsort(shapes, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1) if order.size else ():
        seqlen_q, seqlen_k = int(lengths.q[b[alike[0]]]), int(lengths.k[b[alike[0]]])
        rows = int(min(seqlen_q * tensors.group, most_rows))
        each = rows * seqlen_k + (rows + seqlen_k) * max(problem.hdim_q, problem.hdim_v)
        step = max(BLOCK_ELEMENTS // each, 1)
        for start in range(0, alike.size, step):
            part = alike[start : start + step, None]
            yield Heads(b[part], h[part], seqlen_q, seqlen_k)


def _blocks(tensors: ReferenceInputs, heads: Heads, rows: Array) -> Iterator[Rows]:
    problem = tensors.call.problem
    step = max(BLOCK_ELEMENTS // max(heads.seqlen_k, problem.hdim_q, problem.hdim_v), MIN_BLOCK_ROWS)
    for start in range(0, rows.size, step):
        i, member = np.divmod(rows[None, start : start + step], tensors.group)
        yield Rows(heads, heads.h * tensors.group + member, i)
