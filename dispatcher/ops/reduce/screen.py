"""The screen of a row function: its reductions one after the other, each in a pass of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dispatcher.ops.common.screening import ScreenInterface, distances_of
from dispatcher.ops.reduce.config import traced
from dispatcher.ops.reduce.problem import ReduceCall
from dispatcher.plugin import DATA_TYPES, Architecture, Launch, Plan, Screen, TensorSpec, cpp_type
from dispatcher.tracing import cpp
from dispatcher.tracing.graph import REDUCTIONS
from dispatcher.tracing.numeric import IDENTITIES
from dispatcher.tracing.row import RowFunction

_TEAM = 32
_BUILT_IN = {"sum": "a + b", "max_of": "max_or_nan(a, b)", "min_of": "min_or_nan(a, b)"}


def screen(call: ReduceCall, arch: Architecture) -> Screen:
    function = traced(call.config)
    distances = {name: distances_of(name, call.problem.shape[:-1]) for name in call.problem.outputs}
    launches = (
        _launch(call, replace(function, roots=(root,)), name, distances[name])
        for name, root in zip(distances, function.roots, strict=True)
    )
    return Screen(Plan(tuple(launches)), distances)


def _launch(call: ReduceCall, function: RowFunction, output: str, distances: TensorSpec) -> Launch:
    problem, out = call.problem, call.outputs[output]
    rank, per_element = len(problem.shape), problem.outputs[output]
    interface = ScreenInterface(distances, _TEAM, DATA_TYPES[call.config.data_type])
    interface.constants |= {"kRank": rank, "kPerElement": per_element, "OutType": out.dtype}
    interface.add(f"const {cpp_type(out.dtype)}*", out=out)
    interface.add(f"i64[{rank}]", out_strides=(*out.strides, 0)[:rank], shape=problem.shape)
    fields, inputs = [], {}
    for index, name in enumerate(function.parameters):
        value, param = call.arguments.get(name, function.defaults.get(name)), f"input{index}"
        if isinstance(value, TensorSpec):
            pointer = f"const {cpp_type(value.dtype)}*"
            interface.add(pointer, **{param: value})
            interface.add(f"i64[{rank}]", **{f"{param}_strides": value.broadcast_to(problem.shape).strides})
            fields.append(f"{pointer} {param}; i64 {param}_strides[kRank];")
            inputs[index] = f"widened(row.at(p.{param}, p.{param}_strides, j))"
        else:
            interface.add("f32", **{param: value})
            fields.append(f"float {param};")
            inputs[index] = f"p.{param}"
    interface.headers["screen/function.h"] = "\n".join(
        [
            '#include "screen/row.h"',
            "namespace kd::screen {",
            f"struct Params : Output {{ {' '.join(fields)} }};",
            "KD_DEVICE float evaluate(const Params& p, const Row& row) {",
            *cpp.indented(_statements(function, inputs, per_element)),
            "}}\n",
        ]
    )
    return interface.screen("rows.cpp", "screen_row_function")


def _statements(function: RowFunction, inputs: Mapping[int, str], per_element: bool) -> list[str]:
    """`inputs` are the parameters' expressions at element `j`."""
    graph, writer = function.graph, cpp.Writer(function.graph)
    known = {**inputs, **{index: "row.length" for index, node in enumerate(graph.nodes) if node.op == "size"}}
    lines: list[str] = []

    def define(name: str, parameters: str, root: int, given: Mapping[int, str]) -> None:
        body, names = writer.statements([root], {**known, **given})
        lines.extend(cpp.closure(name, parameters, [*body, f"return float({names[root]});"]))

    for index in graph.needed(function.roots, known):
        node = graph.nodes[index]
        if node.op not in REDUCTIONS:
            continue
        define(f"term{index}", "int j", node.args[0], {})
        if node.op == "reduce":
            partials = dict(zip(graph.partials(index), "ab", strict=True))
            define(f"combine{index}", "float a, float b", node.args[2], partials)
            empty = graph.nodes[node.args[1]].number
        else:
            lines += cpp.closure(f"combine{index}", "float a, float b", [f"return {_BUILT_IN[node.op]};"])
            empty = IDENTITIES[node.op]
        lines.append(
            f"const float total{index} = row.fold(term{index}, combine{index}, {cpp.literal(empty)});"
        )
        known[index] = f"total{index}"
    define("result", "int j", function.roots[0], {})
    return [*lines, "return row.distance(p, result);" if per_element else "return result(0);"]
