"""dK and dV: which keys the reference computes, and where they lie in the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from dispatcher.ops.common.attention.dropout import factor_of
from dispatcher.ops.common.attention.reference.selection import BLOCK_ELEMENTS, gather, live_heads
from dispatcher.ops.common.attention.reference.tensors import Heads, Rows
from dispatcher.ops.common.attention.sequences import key_range
from dispatcher.ops.fmha_bwd.reference.sums import Factors
from dispatcher.ops.fmha_bwd.reference.terms import BackwardInputs, HeadKeys, Inexact
from dispatcher.plugin import Array, Expected, Sample

RUN = 16
"""The keys that a sample takes side by side."""


def expected_of_keys(tensors: BackwardInputs, heads: Heads, blocks: list[slice]) -> Iterator[Expected]:
    config = tensors.call.config
    i, member = np.divmod(np.arange(heads.seqlen_q * tensors.group)[None], tensors.group)
    rows, keys = Rows(heads, heads.h * tensors.group + member, i), HeadKeys(tensors, heads)
    q, dout = (Factors(each, config) for each in (tensors.queries(rows), tensors.of_rows("dout", rows)))
    delta = tensors.delta(rows)
    first, end = key_range(config, i[0], heads.seqlen_q, heads.seqlen_k)
    for columns in blocks:
        begin = int(np.searchsorted(end, columns.start, side="right"))
        part = slice(begin, max(int(np.searchsorted(first, columns.stop)), begin))
        seeing = Rows(heads, rows.h[:, part], i[:, part])
        terms = keys.terms(seeing, columns, Inexact(*(each[:, part] for each in delta)))
        dk, dv = (_index(tensors, name, heads.b, heads.h, np.r_[columns]) for name in ("dk", "dv"))
        yield q.weighted("dk", dk, terms.of_product.transposed(), part, tensors.scale, terms.cancelled.mT)
        yield dout.weighted(
            "dv", dv, terms.p.transposed(), part, factor_of(tensors.inputs), np.zeros((1, 1, 1))
        )


def _axes(tensors: BackwardInputs, output: str) -> str:
    config = tensors.call.config
    return "shd" if tensors.packed else "bhds" if output == "dv" and config.vlayout == "c" else config.layout


def _index(tensors: BackwardInputs, output: str, b: Array, h: Array, j: Array) -> tuple[Any, ...]:
    """Picks whole rows, whose columns come last."""
    where = {"b": b, "h": h, "s": j + tensors.lengths.k_starts[b] if tensors.packed else j, "d": slice(None)}
    return tuple(where[axis] for axis in _axes(tensors, output))


def all_keys(tensors: BackwardInputs) -> Iterator[tuple[Heads, list[slice]]]:
    for heads in gather(tensors, live_heads(tensors), np.inf):
        step = max(BLOCK_ELEMENTS // (heads.seqlen_q * tensors.group), 2 * RUN)
        yield heads, [slice(at, min(at + step, heads.seqlen_k)) for at in range(0, heads.seqlen_k, step)]


def sampled_keys(tensors: BackwardInputs, sample: Sample) -> Iterator[tuple[Heads, list[slice]]]:
    """The suspects, both ends and a tile's edge in a few heads, and with no screen a run of every head."""
    live, suspects, rng = live_heads(tensors), _suspects(tensors, sample), sample.rng
    thorough = {*live[[0, -1, int(rng.integers(live.size))]].tolist()} if live.size else set()
    for number in sorted(thorough | (suspects.keys() & set(live.tolist()))):
        (heads,) = gather(tensors, np.array([number]), np.inf)
        if number in thorough:
            edges = [0, heads.seqlen_k - RUN, 128 - RUN // 2, rng.integers(heads.seqlen_k + 1)]
            yield heads, runs_at([*edges, *suspects[number]], heads.seqlen_k)
        else:
            yield heads, runs_at(suspects[number], heads.seqlen_k, RUN // 4)
    others = live[:0] if sample.screened else np.setdiff1d(live, [*thorough, *suspects])
    for heads in gather(tensors, others, np.inf):
        yield heads, runs_at([rng.integers(max(heads.seqlen_k, 1))], heads.seqlen_k, RUN // 4)


def runs_at(starts: list[Any], count: int, length: int = RUN) -> list[slice]:
    """Runs that cover these among `count` places, and do not overlap."""
    runs = [slice(0, 0)]
    for start in sorted(max(int(start), 0) for start in starts):
        if runs[-1].stop <= start < count:
            runs.append(slice(start, min(start + length, count)))
    return runs[1:]


def _suspects(tensors: BackwardInputs, sample: Sample) -> dict[int, list[int]]:
    """The keys of each KV head."""
    found = defaultdict(list)
    for output in {"dk", "dv"} & sample.suspects.keys():
        for index in sample.suspects[output].tolist():
            at = dict(zip(_axes(tensors, output), index, strict=True))
            if tensors.packed:
                at["b"] = int(np.searchsorted(tensors.lengths.k_starts, at["s"], side="right")) - 1
                at["s"] -= int(tensors.lengths.k_starts[at["b"]]) if at["b"] >= 0 else 0
            found[at["b"] * tensors.call.problem.nhead_k + at["h"]].append(at["s"])
    return found


def unused_keys(tensors: BackwardInputs) -> Iterator[Expected]:
    """Those of a sequence with no queries, beyond `seqlens_k`, or after the last packed sequence."""
    lengths, problem, zero = tensors.lengths, tensors.call.problem, np.zeros(())
    used = np.where(lengths.q * tensors.group > 0, lengths.k, 0)
    room = lengths.k if tensors.packed else np.full_like(used, problem.seqlen_k)
    starts = lengths.k_starts if tensors.packed else np.zeros_like(used)
    spans = [(b, starts[b] + used[b], starts[b] + room[b]) for b in np.flatnonzero(used < room)]
    for b, begin, end in spans + [(0, lengths.k.sum(), problem.seqlen_k)] * tensors.packed:
        for output in ("dk", "dv"):
            where = {"b": b, "s": slice(begin, end)}
            yield Expected(
                output, tuple(where.get(axis, slice(None)) for axis in _axes(tensors, output)), zero, zero
            )
