"""The op that gives a row function's gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.ops.reduce import samples
from dispatcher.ops.reduce.backward import reference
from dispatcher.ops.reduce.backward.config import ReduceBackwardConfig
from dispatcher.ops.reduce.backward.problem import BackwardCall, derivative, infer_problem, output_name
from dispatcher.ops.reduce.backward.sizes import sizes_type
from dispatcher.ops.reduce.config import traced
from dispatcher.ops.reduce.options import TYPICAL_SIZES, backward_options
from dispatcher.ops.reduce.problem import SCALAR, ReduceProblem, seeds_of
from dispatcher.plugin import DATA_TYPES, Op, Output, Scalar, TensorSpec, Work


class ReduceBackwardOp(Op[ReduceBackwardConfig, ReduceProblem]):
    name = "reduce_bwd"
    config_type = ReduceBackwardConfig
    problem = staticmethod(infer_problem)
    expected = staticmethod(reference.expected)
    sizes_type = staticmethod(sizes_type)
    options = staticmethod(backward_options)
    typical_sizes = TYPICAL_SIZES

    def parameters(self, config: ReduceBackwardConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        function = traced(config)
        required = tuple(name for name in function.parameters if name not in function.defaults)
        return (*seeds_of(config), *required), tuple(function.defaults)

    def scalars(self, config: ReduceBackwardConfig) -> Mapping[str, Scalar]:
        return dict.fromkeys(traced(config).parameters[1:], SCALAR)

    def outputs(self, config: ReduceBackwardConfig, problem: ReduceProblem) -> Mapping[str, Output]:
        kinds = dict.fromkeys(problem.tensors, Output(problem.shape, DATA_TYPES[config.data_type]))
        kinds |= dict.fromkeys(problem.scalars, Output((), DATA_TYPES["fp32"]))
        for name, dtype in zip(problem.vectors, problem.vector_dtypes, strict=True):
            kinds[name] = Output(problem.shape[-1:], dtype)
        return {output_name(name): kinds[name] for name in config.names}

    def tuning_sizes(self, call: BackwardCall) -> Mapping[str, int | str]:
        return {"rows": call.problem.rows, "length": str(call.problem.length)}

    def work(self, call: BackwardCall) -> Work:
        problem, function = call.problem, derivative(call.config, call.problem)
        tensors = (*call.arguments.values(), *call.outputs.values())
        nbytes = sum(each.nbytes for each in tensors if isinstance(each, TensorSpec))
        varying = function.varying((*problem.tensors, *problem.vectors, *problem.seeds))
        operations = len(varying.intersection(function.graph.needed(function.roots)))
        flops = problem.rows * problem.length * operations
        return Work(flops, nbytes, values=flops, held=min(problem.length * operations, flops))

    def sample_inputs(
        self, config: ReduceBackwardConfig, rng: np.random.Generator, **sizes: Any
    ) -> dict[str, Any]:
        inputs = samples.sample_inputs(config, rng, **sizes)
        row = inputs[traced(config).parameters[0]]
        outline = sizes_type(config)().outline(config, rng)
        shapes = {seed: row.shape[: outline[seed].ndim] for seed in seeds_of(config)}
        seeds = {seed: rng.standard_normal(shape, np.float32) for seed, shape in shapes.items()}
        return {seed: values.astype(row.dtype) for seed, values in seeds.items()} | inputs
