"""The op that applies a Python function to rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.reduce import reference, samples
from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.ops.reduce.problem import OUTPUT, ReduceCall, ReduceProblem, infer_problem
from dispatcher.plugin import DATA_TYPES, Expected, Op, Output, Sample, Work

_REFERENCE_SECONDS_PER_OPERATION = 2.5e-8
_COMBINING_COST = 8


class ReduceOp(Op[ReduceConfig, ReduceProblem]):
    name = "reduce"
    config_type = ReduceConfig

    def parameters(self, config: ReduceConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        function = traced(config)
        required = tuple(name for name in function.parameters if name not in function.defaults)
        return required, tuple(function.defaults)

    def problem(self, config: ReduceConfig, arguments: Mapping[str, Any]) -> ReduceProblem:
        return infer_problem(config, arguments)

    def outputs(self, config: ReduceConfig, problem: ReduceProblem) -> Mapping[str, Output]:
        shape = problem.shape if problem.per_element else problem.shape[:-1]
        return {OUTPUT: Output(shape, DATA_TYPES[config.data_type])}

    def work(self, call: ReduceCall) -> Work:
        problem, function = call.problem, traced(call.config)
        graph, operands = function.graph, problem.tensors + problem.vectors
        varying = function.varying(operands)
        nodes = [graph.nodes[index] for index in graph.needed([function.root])]
        operations = sum(node.op != "size" and not varying.isdisjoint(node.args) for node in nodes)
        combining = sum(len(graph.needed(node.args[2:])) for node in nodes if node.op == "reduce")
        elements = problem.rows * problem.length
        cost = 1 + operations + _COMBINING_COST * combining
        return Work(
            flops=elements * operations,
            bytes=sum(call.arguments[name].nbytes for name in operands) + call.outputs[OUTPUT].nbytes,
            reference_seconds=elements * cost * _REFERENCE_SECONDS_PER_OPERATION,
        )

    def expected(
        self, call: ReduceCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterable[Expected]:
        return reference.expected(call, inputs, sample)

    def sample_inputs(self, config: ReduceConfig, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
        return samples.sample_inputs(config, rng, sizes)

    def sample_work(self, config: ReduceConfig, rng: np.random.Generator, **sizes: Any) -> Work:
        return samples.sample_work(config, sizes)
