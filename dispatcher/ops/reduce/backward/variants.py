"""Plans a row function's gradients, for every architecture.

The forward pass's skeleton finds what each row's elements have in common. `gradient_elements` then computes
every element, and adds up a few rows' shares in the gradients of vectors and scalars; `gradient_sums` adds up
the rest. No sum depends on the schedule, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from dispatcher.ops.common.interface import Interface
from dispatcher.ops.reduce.backward.config import ReduceBackwardConfig
from dispatcher.ops.reduce.backward.problem import GROUP_ROWS, BackwardCall, derivative, output_name
from dispatcher.ops.reduce.config import ReduceConfig
from dispatcher.ops.reduce.problem import OUTPUT, ReduceCall, ReduceProblem
from dispatcher.ops.reduce.variants import MAX_LENGTH, PortableReduce
from dispatcher.ops.reduce.views import merge_rows
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Call,
    Kernel,
    Launch,
    Plan,
    PlanBuilder,
    TensorSpec,
    Variant,
    copy_kernel,
    cpp_type,
)
from dispatcher.tracing import cpp
from dispatcher.tracing.graph import REDUCTIONS
from dispatcher.tracing.row import RowFunction

_THREADS = 256
_FLOAT = DATA_TYPES["fp32"]


class PortableReduceBackward(Variant[ReduceBackwardConfig, ReduceProblem]):
    op = "reduce_bwd"
    name = "portable"
    takes_scalars = True

    def refusal(self, call: BackwardCall, arch: Architecture) -> str | None:
        rows, length = call.problem.rows, call.problem.length
        return f"it takes at most {MAX_LENGTH} rows and columns" if max(rows, length) > MAX_LENGTH else None

    def kernels(self, call: BackwardCall, arch: Architecture) -> Iterable[Kernel]:
        steps = _Steps(call, arch)
        totals = PortableReduce().kernels(steps.totals_call(), arch) if steps.totals else ()
        copy = copy_kernel(DATA_TYPES[call.config.data_type].itemsize)
        return [*totals, *(launch.kernel for launch in steps.launches()), copy]

    def plan(self, call: BackwardCall, arch: Architecture) -> Plan:
        steps = _Steps(call, arch)
        if steps.totals and call.problem.rows and call.problem.length:
            steps.builder.include(PortableReduce().plan(steps.totals_call(), arch))
        steps.builder.add(*steps.launches())
        return steps.builder.build(totals_per_row=len(steps.totals))


class _Steps:
    def __init__(self, call: BackwardCall, arch: Architecture) -> None:
        problem, self.builder = call.problem, PlanBuilder()
        self._call, self._arch, self._function = call, arch, derivative(call.config, problem)
        self.totals = _totals(self._function, (*problem.tensors, *problem.vectors, *problem.seeds))
        self._stored = self.builder.scratch((problem.rows, len(self.totals)), _FLOAT)
        tensors = {name: call.arguments[name] for name in (*problem.tensors, *problem.seeds)}
        for name in (name for name, varies in problem.seeds.items() if not varies):
            tensors[name] = tensors[name].view(problem.shape, (*tensors[name].strides, 0))
        self._views = {name: self._matrix(tensor, is_output=False) for name, tensor in tensors.items()}

    def _matrix(self, tensor: TensorSpec, is_output: bool) -> TensorSpec:
        """As [rows, length], with the rows in their order."""
        order = TensorSpec.dense("", tensor.shape, tensor.dtype)
        if merge_rows([order, tensor])[1].ndim > 2:
            tensor = (self.builder.staged_output if is_output else self.builder.staged_input)(tensor)
        view = merge_rows([order, tensor])[1]
        return replace(view, shape=(self._call.problem.rows, view.shape[-1]), strides=view.strides[-2:])

    def totals_call(self) -> ReduceCall:
        call, function = self._call, replace(self._function, roots=self.totals)
        config = ReduceConfig.model_construct(data_type=call.config.data_type, function=function.function)
        config._traced("function", function.function, lambda _: function)
        shape, element = (call.problem.rows, call.problem.length), DATA_TYPES[call.config.data_type]
        problem = replace(
            call.problem, shape=shape, tensors=tuple(self._views), per_element=(False,), as_floats=True
        )
        step = len(self.totals) * _FLOAT.itemsize // element.itemsize
        output = replace(self._stored, shape=shape[:1], strides=(step,), dtype=element)
        return Call(config, problem, {**call.arguments, **self._views}, {OUTPUT: output}, call.scalars)

    def launches(self) -> list[Launch]:
        call, problem, function = self._call, self._call.problem, self._function
        groups = -(-problem.rows // GROUP_ROWS) if problem.length else 0
        interface, sums = Interface(), []
        interface.constants = {"kGroupRows": GROUP_ROWS}
        interface.add("i32", rows=problem.rows, length=problem.length, groups=groups)
        interface.add("const float*", totals=self._stored if self.totals else None)
        common, reads, matrix = set(interface.params), {}, (problem.rows, problem.length)
        for index, name in enumerate(function.parameters):
            param = f"input{index}"
            if name in problem.scalars:
                kind, value = call.scalar(name, "f32", function.defaults.get(name))
                interface.add(kind, **{param: value})
                reads[index] = f"read_scalar<float>(p.{param})"
            else:
                view = self._views.get(name) or call.arguments[name].broadcast_to(matrix)
                interface.add_tensor(f"const {cpp_type(view.dtype)}*", param, view, 2)
                reads[index] = f"to_float(at(p.{param}, p.{param}_strides, row, column))"
        reads |= {node: f"p.totals[row * {len(self.totals)} + {n}]" for n, node in enumerate(self.totals)}
        writes: tuple[list[str], list[str]] = [], []
        for number, name in enumerate(call.config.names):
            output, param = call.outputs[output_name(name)], f"output{number}"
            place = f"at(p.{param}, p.{param}_strides, row, column)"
            if name in problem.tensors:
                view = self._matrix(output, is_output=True)
                writes[0].append(f"{place} = from_float<{cpp_type(view.dtype)}>(results[{number}]);")
            else:
                shares = self.builder.scratch((output.size, groups), _FLOAT)
                view = shares.transpose(1, 0)
                sums.append(self._sum(shares, output))
                writes[1].append(f"{'' if output.shape else 'if (column == 0) '}{place} = results[{number}];")
            interface.add_tensor(f"{cpp_type(view.dtype)}*", param, view, 2)
        own = {name: kind for name, kind in interface.params.items() if name not in common}
        interface.headers["reduce/gradient_function.h"] = _header(function, own, reads, writes)
        blocks = -(-groups * problem.length // _THREADS)
        return [interface.launch("reduce/gradient.cpp", "gradient_elements", blocks, _THREADS, 0), *sums]

    def _sum(self, shares: TensorSpec, output: TensorSpec) -> Launch:
        interface, (columns, groups) = Interface(), shares.shape
        interface.constants = {"Element": output.dtype}
        interface.add("const float*", shares=shares)
        interface.add("Element*", output=output)
        interface.add("i64", stride=output.strides[0] if output.shape else 0)
        interface.add("i32", columns=columns, groups=groups)
        blocks = -(-columns * self._arch.wave_size // _THREADS)
        return interface.launch("reduce/gradient_sums.cpp", "gradient_sums", blocks, _THREADS, 0)


def _totals(function: RowFunction, tensors: Sequence[str]) -> tuple[int, ...]:
    """The floats that elements need of the reductions: the last that are the same along the row."""
    graph, varying = function.graph, function.varying(tensors)
    reduced: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if node.op in REDUCTIONS or (node.op != "size" and reduced.intersection(node.args)):
            reduced.add(index)
    shared = {index for index in reduced - varying if graph.nodes[index].kind == "float"}
    nodes = [graph.nodes[index] for index in graph.needed(function.roots, shared | _sizes(function).keys())]
    return tuple(sorted(shared & {*function.roots, *(arg for node in nodes for arg in node.args)}))


def _sizes(function: RowFunction) -> dict[int, str]:
    return {index: "p.length" for index, node in enumerate(function.graph.nodes) if node.op == "size"}


def _header(
    function: RowFunction, params: Mapping[str, str], reads: Mapping[int, str], writes: Sequence[list[str]]
) -> str:
    lines, names = cpp.Writer(function.graph).statements(function.roots, {**reads, **_sizes(function)})
    lines += [f"results[{number}] = {names[root]};" for number, root in enumerate(function.roots)]
    fields = (f"{kind.partition('[')[0]} {name}{'[2]' * ('[' in kind)};" for name, kind in params.items())
    text = [
        f'#pragma once\n{cpp.INCLUDE}\n#include "reduce/gradient_params.h"\n\nnamespace kd::gradient {{',
        f"struct Params : Problem {{ {' '.join(fields)} }};",
        f"constexpr int kResults = {len(function.roots)};",
    ]
    for name, body in zip(("compute", "write_elements", "write_shares"), (lines, *writes), strict=True):
        text += [f"KD_DEVICE void {name}(const Params& p, i64 row, int column, float* results) {{"]
        text += [*cpp.indented(body), "}"]
    return "\n".join([*text, "}\n"])
