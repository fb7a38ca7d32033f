"""The derivative in float64, and the bound on a float32 kernel of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.reduce.backward.problem import GROUP_ROWS, BackwardCall, derivative, output_name
from dispatcher.ops.reduce.reference import PART_ELEMENTS, depth_of
from dispatcher.plugin import Expected, Sample, rounding_bound
from dispatcher.tracing.intervals import FLOAT_MAX, ROUNDOFF

_TREE_DEPTH = 8


def expected(call: BackwardCall, inputs: Mapping[str, Any], sample: Sample | None) -> Iterator[Expected]:
    """Never a sample, because a vector's gradient needs every row."""
    problem, function, names = call.problem, derivative(call.config, call.problem), call.config.names
    shared = {name: inputs[name] for name in problem.vectors}
    shared |= {name: float(inputs.get(name, function.defaults.get(name))) for name in problem.scalars}
    tensors = {name: inputs[name] for name in problem.tensors}
    for seed, varies in problem.seeds.items():
        tensors[seed] = np.broadcast_to(inputs[seed] if varies else inputs[seed][..., None], problem.shape)
    # The value, its error, where it may overflow, and the size of its terms.
    sums = {
        name: np.zeros((4, *call.outputs[output_name(name)].shape)) for name in names if name not in tensors
    }
    step = max(PART_ELEMENTS // max(problem.length, 1), 1)
    for first in range(0, problem.rows if problem.length else 0, step):
        rows = np.arange(first, min(first + step, problem.rows))
        index = np.unravel_index(rows, problem.shape[:-1]) if len(problem.shape) > 1 else ()
        part = {name: tensor[index] for name, tensor in tensors.items()}
        shape = part[problem.tensors[0]].shape
        for name, result in zip(
            names, function.evaluate(shared | part, depth_of(problem.length)), strict=True
        ):
            value, error, may_overflow = (np.broadcast_to(each, shape) for each in result)
            if name in tensors:
                yield _expected(call, name, index, value, error, may_overflow)
                continue
            terms = np.reshape([value, error, may_overflow, np.abs(value) + error], (4, len(rows), -1))
            with np.errstate(invalid="ignore"):
                sums[name] += (terms if name in problem.vectors else terms[..., 0]).sum(axis=1)
    depth = min(problem.rows, GROUP_ROWS + problem.rows // GROUP_ROWS**2 + _TREE_DEPTH)
    for name, (value, error, may_overflow, size) in sums.items():
        overflows = np.isfinite(value) & (size > FLOAT_MAX)
        error = np.where(overflows, np.inf, error + np.where(np.isfinite(size), size, 0) * depth * ROUNDOFF)
        yield _expected(call, name, (...,), value, error, (may_overflow > 0) | overflows)


def _expected(
    call: BackwardCall, name: str, index: Any, value: Any, error: Any, may_overflow: Any
) -> Expected:
    output = output_name(name)
    bound = rounding_bound(np.where(np.isfinite(value), value, 0.0), error, call.outputs[output].dtype)
    return Expected(output, index, np.asarray(value), np.asarray(bound), may_overflow)
