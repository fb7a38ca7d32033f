"""The op that applies a Python function to rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dispatcher.ops.reduce import mistakes, reference, samples, screen
from dispatcher.ops.reduce.config import ReduceConfig, traced
from dispatcher.ops.reduce.options import TYPICAL_SIZES, options
from dispatcher.ops.reduce.problem import SCALAR, ReduceCall, ReduceProblem, infer_problem, seeds_of
from dispatcher.ops.reduce.sizes import sizes_type
from dispatcher.plugin import DATA_TYPES, Gradient, Op, Output, Scalar, Work
from dispatcher.tracing.row import RowFunction


class ReduceOp(Op[ReduceConfig, ReduceProblem]):
    name = "reduce"
    config_type = ReduceConfig
    problem = staticmethod(infer_problem)
    expected = staticmethod(reference.expected)
    axes = staticmethod(mistakes.axes)
    mistakes = staticmethod(mistakes.mistakes)
    screen = staticmethod(screen.screen)
    sample_inputs = staticmethod(samples.sample_inputs)
    sizes_type = staticmethod(sizes_type)
    options = staticmethod(options)
    typical_sizes = TYPICAL_SIZES

    def parameters(self, config: ReduceConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        function = traced(config)
        required = tuple(name for name in function.parameters if name not in function.defaults)
        return required, tuple(function.defaults)

    def scalars(self, config: ReduceConfig) -> Mapping[str, Scalar]:
        return dict.fromkeys(traced(config).parameters[1:], SCALAR)

    def outputs(self, config: ReduceConfig, problem: ReduceProblem) -> Mapping[str, Output]:
        dtype = DATA_TYPES[config.data_type]
        return {name: Output(problem.output_shape(varies), dtype) for name, varies in problem.outputs.items()}

    def gradient(
        self, config: ReduceConfig, given: Collection[str], wanted: Collection[str], deterministic: bool
    ) -> Gradient:
        names = tuple(wanted)
        backward = {"op": "reduce_bwd", "data_type": config.data_type, "function": config.function}
        return Gradient(backward | {"wanted": names}, incoming=seeds_of(config), arguments=given, gives=names)

    def tuning_sizes(self, call: ReduceCall) -> Mapping[str, int | str]:
        return {"rows": call.problem.rows, "length": str(call.problem.length)}

    def work(self, call: ReduceCall) -> Work:
        problem, function = call.problem, traced(call.config)
        operands = problem.tensors + problem.vectors
        outputs = call.outputs.values()
        nbytes = sum(each.nbytes for each in (*(call.arguments[name] for name in operands), *outputs))
        graph, varying = function.graph, function.varying(operands)
        nodes = [graph.nodes[index] for index in graph.needed(function.roots)]
        operations = sum(node.op != "size" and not varying.isdisjoint(node.args) for node in nodes)
        combining = sum(len(graph.needed(node.args[2:])) for node in nodes if node.op == "reduce")
        elements = problem.rows * problem.length
        values = elements * (1 + operations + combining) + sum(each.size for each in outputs)
        held = min(problem.length, elements) * (1 + _most_held(function, varying))
        return Work(elements * operations, nbytes, values=values, held=held)


def _most_held(function: RowFunction, varying: Collection[int]) -> int:
    """How many whole rows are alive at once, where each is dropped after its last use."""
    held, most = set(function.roots), 1
    for index in reversed(function.graph.needed(function.roots)):
        held.update(arg for arg in function.graph.nodes[index].args if arg in varying)
        most = max(most, len(held))
        if index >= len(function.parameters):
            held.discard(index)
    return most
