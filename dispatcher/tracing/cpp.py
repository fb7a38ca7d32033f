"""Writes nodes as C++ statements. Only numbers and generated names get into the text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dispatcher.tracing.graph import Graph, Node

INCLUDE = '#include "arch/elementary.h"'

INDEX_LIMIT = 2**29
"""Integer parameters lie below this. Arithmetic that could then leave 32 bits is done in 64."""

_MAX_INLINED = 128
_INSTRUCTIONS = {"real_power": 48, "tanh": 8, "approx_log": 8, "div_rn": 8, "kd::sqrt": 8}
_UNROLLED_POWERS = range(-64, 65)

_Range = tuple[int, int]
_INT64: _Range = (-(2**63), 2**63 - 1)

_SHARED = {
    "where": "{0} ? {1} : {2}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
}
_FORMS = {
    "bool": _SHARED | {"not": "!{0}"},
    "int": _SHARED
    | {
        "convert": "{0}",
        "not": "~{0}",
        "abs": "{0} < 0 ? -{0} : {0}",
        "max": "kd::max({0}, {1})",
        "min": "kd::min({0}, {1})",
        "floordiv": "kd::floor_divide({0}, {1})",
        "mod": "kd::floor_modulo({0}, {1})",
    },
    "float": _SHARED
    | {name: f"kd::{name}_rn({{0}}, {{1}})" for name in ("add", "sub", "mul", "div")}
    | {name: f"kd::{name}({{0}})" for name in ("abs", "sqrt", "fast_exp")}
    | {name: f"kd::approx_{name}({{0}})" for name in ("exp", "log", "rsqrt")}
    | {
        "tanh": "kd::fast_tanh({0})",
        "pow": "kd::real_power({0}, {1})",
        "fusable_mul": "{0} * {1}",
        "convert": "float({0})",
        "max": "kd::max_or_nan({0}, {1})",
        "min": "kd::min_or_nan({0}, {1})",
    },
}


def literal(value: float) -> str:
    """The nearest float32."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(single):
        return f"kd::bit_cast<float>({int(single.view(np.uint32)):#x}u)"
    return f"{float(single)!r}f"  # NumPy's own digits depend on its print options.


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def is_long(body: Sequence[str]) -> bool:
    """Whether inlining it in a kernel's dozens of places would make compiling slow."""
    costs = (next((cost for name, cost in _INSTRUCTIONS.items() if name in line), 1) for line in body)
    return sum(costs) > _MAX_INLINED


def closure(name: str, parameters: str, body: Sequence[str]) -> list[str]:
    """A lambda, which stays a call if it is long."""
    attribute = " __attribute__((noinline))" if is_long(body) else ""
    return [f"const auto {name} = [=]({parameters}){attribute} {{", *indented(body), "};"]


class Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._ranges = integer_ranges(graph, {})

    def type(self, index: int) -> str:
        kind = self._graph.nodes[index].kind
        return self._integer_type([index]) if kind == "int" else kind

    def statements(self, roots: Sequence[int], known: Mapping[int, str]) -> tuple[list[str], dict[int, str]]:
        """The lines that compute `roots` from the `known` expressions, and the names of all these nodes."""
        names, lines = dict(known), []
        for index in self._graph.needed(roots, known):
            # A whole exponent goes into the text again, as a template's argument.
            attribute = "[[maybe_unused]] " if self._graph.nodes[index].op == "constant" else ""
            lines.append(f"{attribute}const {self.type(index)} t{index} = {self._expression(index, names)};")
            names[index] = f"t{index}"
        return lines, names

    def _integer_type(self, indices: Sequence[int]) -> str:
        narrow = all(-(2**31) < end < 2**31 for index in indices for end in self._ranges[index])
        return "int" if narrow else "kd::i64"

    def _expression(self, index: int, names: Mapping[int, str]) -> str:
        node = self._graph.nodes[index]
        args = [names[arg] for arg in node.args]
        if node.op == "constant":
            return literal(node.number) if node.kind == "float" else str(node.data)
        if node.op == "load":
            return f"{args[0]}.template at<{self.type(index)}>({', '.join(args[1:])})"
        if node.op == "outside":
            return f"{args[0]}.lacks({node.data}, {args[1]})"
        if node.op == "pow":
            exponent = self._graph.nodes[node.args[1]]
            if exponent.op == "constant" and exponent.number in _UNROLLED_POWERS:
                return f"kd::integer_power<{int(exponent.number)}>({args[0]})"
        if node.kind == "int" and node.op not in ("where", "convert"):
            return self._integer_expression(index, args)
        return _FORMS[node.kind][node.op].format(*args)

    def _integer_expression(self, index: int, args: Sequence[str]) -> str:
        node = self._graph.nodes[index]
        work, form = self._integer_type([index, *node.args]), _FORMS["int"][node.op]
        ranges = [self._ranges[arg] for arg in node.args]
        if node.op in ("floordiv", "mod") and ranges[0][0] >= 0 and ranges[1][0] > 0:
            work = "kd::u32" if work == "int" else "kd::u64"
            form = "{0} / {1}" if node.op == "floordiv" else "{0} % {1}"
        elif node.op in ("add", "sub", "mul", "neg") and self._ranges[index] == _INT64:
            work = "kd::u64"  # Wraps around, as NumPy does.
        return f"{self.type(index)}({form.format(*(f'{work}({arg})' for arg in args))})"


def integer_ranges(graph: Graph, inputs: Mapping[str, _Range]) -> list[_Range]:
    """The lowest and the highest value of each integer node, given any that are known of the parameters."""
    ranges: list[_Range] = []
    for node in graph.nodes:
        known = inputs.get(node.data) if node.op == "input" else None
        ranges.append(known or _range(node, [ranges[arg] for arg in node.args]))
    return ranges


def _range(node: Node, args: Sequence[_Range]) -> _Range:
    if node.kind == "tensor" or (node.op, node.kind) == ("load", "int"):
        return args[0] if args else _INT64
    if node.kind != "int":
        return 0, 1
    low, high = _unbounded_range(node, args)
    return (low, high) if _INT64[0] <= low and high <= _INT64[1] else _INT64


def _unbounded_range(node: Node, args: Sequence[_Range]) -> _Range:
    if node.op == "constant":
        return int(node.data), int(node.data)
    if node.op in ("input", "size", "convert"):
        return 0, {"input": INDEX_LIMIT - 1, "size": 2**31 - 1, "convert": 1}[node.op]
    a, b = args[-2:] if len(args) > 1 else (args[0], args[0])
    largest = max(map(abs, a))
    match node.op:
        case "add":
            ends = [a[0] + b[0], a[1] + b[1]]
        case "sub":
            ends = [a[0] - b[1], a[1] - b[0]]
        case "mul":
            ends = [x * y for x in a for y in b]
        case "neg":
            ends = [-a[1], -a[0]]
        case "not":
            ends = [~a[1], ~a[0]]
        case "abs":
            ends = [0, largest]
        case "floordiv":
            ends = [x // y for x in a for y in b] if b[0] > 0 else [-largest, largest]
        case "mod":
            ends = [min(b[0] + 1, 0), max(b[1] - 1, 0)]
        case "and" | "or" | "xor":
            top = 1 << max(end.bit_length() for end in (*a, *b))
            ends = [0 if min(*a, *b) >= 0 else -top, top - 1]
        case _:
            ends = [*a, *b]
    return min(ends), max(ends)
