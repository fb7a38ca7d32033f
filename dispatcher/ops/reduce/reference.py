"""The traced function in float64, and the bound on a float32 kernel of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.reduce.config import traced
from dispatcher.ops.reduce.problem import MAX_CHAIN, ReduceCall, ReduceProblem
from dispatcher.plugin import DATA_TYPES, Array, Expected, Sample, rounding_bound

PART_ELEMENTS = 2**15
_SAMPLE_ELEMENTS = 2**21

# A packet's own elements, then the trees over a wave, a block or cluster, and the partial results.
_TREE_DEPTH = 8 + 32


def expected(call: ReduceCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    problem, function = call.problem, traced(call.config)
    if not any(each.size for each in call.outputs.values()):
        return
    shared = {name: inputs[name].astype(np.float64) for name in problem.vectors}
    shared |= {name: float(inputs.get(name, function.defaults.get(name))) for name in problem.scalars}
    depth = depth_of(problem.length)
    rows = range(problem.rows) if sample is None else _sampled_rows(problem, sample)
    step = max(PART_ELEMENTS // max(problem.length, 1), 1)
    for first in range(0, len(rows), step):
        chosen = np.asarray(rows[first : first + step])
        index = np.unravel_index(chosen, problem.shape[:-1]) if len(problem.shape) > 1 else ()
        tensors = {name: inputs[name][index] for name in problem.tensors}
        shape = tensors[problem.tensors[0]].shape
        results = function.evaluate(shared | tensors, depth)
        for (name, varies), parts in zip(problem.outputs.items(), results, strict=True):
            value, error, may_overflow = (
                np.broadcast_to(part, shape) if varies else np.broadcast_to(part, (*shape[:-1], 1))[..., 0]
                for part in parts
            )
            # An infinite result must be met exactly; its own size would allow any error.
            size = np.where(np.isfinite(value), value, 0.0)
            bound = rounding_bound(size, error, DATA_TYPES[call.config.data_type])
            if value.size:
                yield Expected(name, index, value, bound, may_overflow)


def depth_of(length: int) -> int:
    """The most roundings between an element and its row's total.

    A thread combines a chain of packets, and for the longest rows a chain of partial results too.
    """
    return min(length, MAX_CHAIN + min(length // 2**16, MAX_CHAIN) + _TREE_DEPTH)


def _sampled_rows(problem: ReduceProblem, sample: Sample) -> Array:
    """Of long rows only a few, but always the first, the last and the suspects.

    Unless a screen has seen them, also one for each index of the axes before the last two, as of each head.
    """
    outer = problem.shape[:-1]
    found = (each[:, : len(outer)] for each in sample.suspects.values())
    suspects = np.concatenate([np.zeros((0, len(outer)), np.int64), *found])
    required = [0, problem.rows - 1, *(np.ravel_multi_index(tuple(suspects.T), outer) if outer else ())]
    if len(outer) > 1 and not sample.screened:
        firsts = np.arange(0, problem.rows, outer[-1])
        required += (firsts + sample.rng.integers(0, outer[-1], firsts.size)).tolist()
    rows = sample.rng.permutation(sample.rows(problem.rows))
    count = max(_SAMPLE_ELEMENTS // max(problem.length, 1), 1)
    chosen = np.union1d(rows[:count], required)
    inside: Array = chosen[(chosen >= 0) & (chosen < problem.rows)]
    return inside
