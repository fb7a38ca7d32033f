"""The gradients of the bias and of the sinks: plain float32 sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from dispatcher.ops.common.attention.reference import precision
from dispatcher.ops.common.attention.reference.selection import BLOCK_ELEMENTS, all_rows
from dispatcher.ops.common.attention.reference.tensors import Heads, Rows
from dispatcher.ops.fmha_bwd.reference.keys import RUN, runs_at
from dispatcher.ops.fmha_bwd.reference.sums import judged
from dispatcher.ops.fmha_bwd.reference.terms import BackwardInputs, HeadKeys, Inexact
from dispatcher.plugin import Array, Expected, Sample

_Patch = tuple[int, int, slice, slice]
"""Of the bias, with four axes."""
_LAST_STEPS = 512
"""A kernel adds up 16 x 16 sums side by side or more, and then those in at most so many steps."""


def expected_of_sinks(tensors: BackwardInputs) -> Iterator[Expected]:
    sinks = tensors.inputs["sinks"]
    sums = np.zeros((4, sinks.size))
    for _, blocks in all_rows(tensors):
        for rows in blocks:
            sink, lse = tensors.of_heads("sinks", rows)[..., None], tensors.of_rows("lse", rows)
            p = np.where((sink == -np.inf) | (lse == -np.inf), 0.0, np.exp(np.minimum(sink - lse, 0)))
            spread = np.expm1(precision.FEW_ROUNDINGS * (np.abs(sink) + np.abs(lse) + 1))
            delta = tensors.delta(rows)
            term = Inexact(-p, np.where(p > 0, p * spread, 0.0) + precision.FLUSHED_SUM).times(delta)
            for total, part in zip(sums, (*term, np.abs(term.value), p * delta.error), strict=True):
                total += np.bincount(rows.h.ravel(), part.ravel(), sinks.size)
    value, error, size, cancelled = sums
    error += (tensors.used_tokens / 256 + _LAST_STEPS) * precision.ADDITION * size
    yield judged("dsinks", (slice(None),), Inexact(value, error), sinks.dtype, cancelled)


def expected_of_bias(tensors: BackwardInputs, sample: Sample | None) -> Iterator[Expected]:
    bias = tensors.inputs["bias"]
    shape = (1,) * (4 - bias.ndim) + bias.shape
    for patch in _all_patches(shape) if sample is None else _sampled_patches(shape, sample):
        (value, error, size, cancelled), steps = _sum_patch(tensors, shape, patch)
        error += (steps + _LAST_STEPS * (1 in shape[2:])) * precision.ADDITION * size
        index = patch[4 - bias.ndim :]
        parts = (each.reshape(bias[index].shape) for each in (value, error))
        yield judged("dbias", index, Inexact(*parts), bias.dtype, cancelled)


def _all_patches(shape: tuple[int, ...]) -> Iterator[_Patch]:
    step = max(BLOCK_ELEMENTS // max(shape[3], 1), 2 * RUN)
    for b, h, row in itertools.product(range(shape[0]), range(shape[1]), range(0, shape[2], step)):
        yield b, h, slice(row, min(row + step, shape[2])), slice(0, shape[3])


def _sampled_patches(shape: tuple[int, ...], sample: Sample) -> Iterator[_Patch]:
    """Whole rows, or where all the queries share one, runs of its keys."""
    if not math.prod(shape):
        return
    places = [[0] * 4, [size - 1 for size in shape], *sample.rng.integers(0, shape, (4, 4)).tolist()]
    places += [[0] * (4 - len(index)) + index for index in sample.suspects.get("dbias", np.zeros(0)).tolist()]
    axis = 2 if shape[2] > 1 else 3
    for (b, h), alike in itertools.groupby(sorted(places), key=lambda place: place[:2]):
        for run in runs_at([place[axis] for place in alike], shape[axis], RUN // 2):
            yield (b, h, run, slice(0, shape[3])) if axis == 2 else (b, h, slice(0, 1), run)


def _sum_patch(tensors: BackwardInputs, shape: tuple[int, ...], patch: _Patch) -> tuple[Array, int]:
    """The sums of dS, of its errors, its sizes and `Terms.cancelled`; and the steps of a kernel's longest."""
    problem, lengths = tensors.call.problem, tensors.lengths
    own_b, own_h, own_rows, own_keys = patch
    sums, steps = np.zeros((4, own_rows.stop - own_rows.start, own_keys.stop - own_keys.start)), 0
    summed = tuple(axis for axis in (1, 2) if shape[axis + 1] == 1)
    for b in range(problem.batch) if shape[0] == 1 else [own_b]:
        queries, keys = int(lengths.q[b]), int(lengths.k[b])
        i = np.arange(queries)[slice(None) if shape[2] == 1 else own_rows]
        columns = slice(0, keys) if shape[3] == 1 else slice(own_keys.start, min(own_keys.stop, keys))
        width = columns.stop - columns.start
        for h in (range(problem.nhead_q) if shape[1] == 1 else [own_h]) if i.size and width > 0 else ():
            heads = Heads(np.array([[b]]), np.array([[h // tensors.group]]), queries, keys)
            head_keys, step = HeadKeys(tensors, heads), max(BLOCK_ELEMENTS // width, 2 * RUN)
            steps += math.prod(-(-(i.size, width)[axis - 1] // 16) for axis in summed)
            for start in range(0, i.size, step):
                block = i[None, start : start + step]
                terms = head_keys.terms(Rows(heads, np.full_like(block, h), block), columns)
                parts = np.concatenate([*terms.of_bias, np.abs(terms.of_bias.value), terms.cancelled])
                parts, first = parts.sum(axis=summed, keepdims=True), start * (shape[2] > 1)
                sums[:, first : first + parts.shape[1], : parts.shape[2]] += parts
    return sums, steps
