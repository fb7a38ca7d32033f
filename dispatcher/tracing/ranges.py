"""Writes the C++ that bounds a function over ranges of some of its indices: see tile/bounds.h.

What depends on one of those alone is tried at each of its values, which suits any operation and any tensor.
Only what joins several needs rules, and those are all the same: a monotone operation has its extremes at the
corners.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dispatcher.tracing import cpp
from dispatcher.tracing.graph import Graph

INCLUDES = ('#include "arch/table.h"', '#include "tile/bounds.h"')

_ALWAYS = ("add", "sub", "mul", "neg", "min", "max", "convert", "lt", "le", "not", "where")
_MONOTONE = dict.fromkeys(_ALWAYS, "true") | {
    "abs": "{0}.low >= 0 || {0}.high <= 0",
    "eq": "{0}.high < {1}.low || {1}.high < {0}.low",
    "div": "{1}.low > 0 || {1}.high < 0",
    "floordiv": "{1}.low > 0",
    "mod": "{1}.low > 0 && {1}.low == {1}.high && "
    "kd::floor_divide<kd::i64>({0}.low, {1}.low) == kd::floor_divide<kd::i64>({0}.high, {1}.low)",
    "outside": "{0}.low >= 0",
}
"""When an operation is so, by the bounds of its operands."""
_MAY_WRAP = ("add", "sub", "mul", "neg", "abs")
_LARGEST = 2**63 - 1


def statements(graph: Graph, root: int, known: Mapping[int, str], ranged: Collection[int]) -> list[str]:
    """A function's body. Of the `known` inputs, the `ranged` ones are `Bounds`."""
    nodes, writer, ranges = graph.nodes, cpp.Writer(graph), cpp.integer_ranges(graph, {})
    varies: list[set[int]] = []
    for index, node in enumerate(nodes):
        varies.append({index} if index in ranged else set().union(*(varies[arg] for arg in node.args)))
    needed = graph.needed([root])
    lines, fixed = writer.statements([index for index in needed if not varies[index]], known)
    bounds = {index: known[index] for index in ranged}

    def closure(index: int, parameters: Mapping[int, str]) -> str:
        body, names = writer.statements([index], fixed | dict(parameters))
        signature = ", ".join(f"{writer.type(arg)} {name}" for arg, name in parameters.items())
        return f"[&]({signature}) {{ {' '.join(body)} return {names[index]}; }}"

    def bounds_of(index: int) -> str:
        if not varies[index]:
            return f"kd::point({fixed[index]})"
        if index not in bounds:
            (one,) = varies[index]
            lines.append(
                f"const auto r{index} = kd::over_indices({closure(index, {one: 'x'})}, {known[one]});"
            )
            bounds[index] = f"r{index}"
        return bounds[index]

    for index in (index for index in needed if len(varies[index]) > 1):
        node, kind = nodes[index], writer.type(index)
        args = [arg for arg in node.args if nodes[arg].kind != "tensor"]
        operands = {arg: bounds_of(arg) for arg in args}
        monotone = _MONOTONE.get(node.op, "false")
        if len(operands) < len(args) or (node.op in _MAY_WRAP and max(ranges[index]) == _LARGEST):
            monotone = "false"
        if all(nodes[arg].kind == "bool" for arg in node.args):
            monotone = "true"
        ends = [f"{kind}({end % 2**64}ull)" for end in ranges[index]]
        anything = ", ".join(["-kd::infinity()", "kd::infinity()"] if node.kind == "float" else ends)
        function = closure(index, {arg: f"x{arg}" for arg in operands})
        lines.append(
            f"const auto r{index} = kd::over_ranges<{kind}>({function}, "
            f"{monotone.format(*operands.values())}, {{{anything}}}, {', '.join(operands.values())});"
        )
        bounds[index] = f"r{index}"
    result = bounds_of(root)
    return [*lines, f"return {result};"]
