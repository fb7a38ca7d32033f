"""The op that applies a Python function to rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.reduce import reference, samples
from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.ops.reduce.problem import OUTPUT, SCALAR, ReduceCall, ReduceProblem, infer_problem
from dispatcher.ops.reduce.work import count_work
from dispatcher.plugin import DATA_TYPES, Expected, Op, Output, Sample, Scalar, Work


class ReduceOp(Op[ReduceConfig, ReduceProblem]):
    name = "reduce"
    config_type = ReduceConfig

    def parameters(self, config: ReduceConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        function = traced(config)
        required = tuple(name for name in function.parameters if name not in function.defaults)
        return required, tuple(function.defaults)

    def scalars(self, config: ReduceConfig) -> Mapping[str, Scalar]:
        return dict.fromkeys(traced(config).parameters[1:], SCALAR)

    def problem(self, config: ReduceConfig, arguments: Mapping[str, Any]) -> ReduceProblem:
        return infer_problem(config, arguments)

    def outputs(self, config: ReduceConfig, problem: ReduceProblem) -> Mapping[str, Output]:
        shape = problem.shape if problem.per_element else problem.shape[:-1]
        return {OUTPUT: Output(shape, DATA_TYPES[config.data_type])}

    def work(self, call: ReduceCall) -> Work:
        problem = call.problem
        operands = problem.tensors + problem.vectors
        nbytes = sum(call.arguments[name].nbytes for name in operands) + call.outputs[OUTPUT].nbytes
        return count_work(traced(call.config), operands, problem.rows, problem.length, nbytes)

    def expected(
        self, call: ReduceCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterable[Expected]:
        return reference.expected(call, inputs, sample)

    def sample_inputs(self, config: ReduceConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
        return samples.sample_inputs(config, rng, sizes)

    def sample_work(self, config: ReduceConfig, rng: np.random.Generator, **sizes: Any) -> Work:
        return samples.sample_work(config, sizes)
