"""Schedules a traced function into passes over the row, and writes it as the skeleton's `row_function`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from dispatcher.tracing import cpp
from dispatcher.tracing.graph import REDUCTIONS
from dispatcher.tracing.numeric import IDENTITIES
from dispatcher.tracing.row import RowFunction

_COMBINE = {"sum": "a + b", "max_of": "kd::max_or_nan(a, b)", "min_of": "kd::min_or_nan(a, b)"}

# The total of no elements, under a user's combining function. No number would leave all others unchanged, so
# it is a NaN that no arithmetic makes.
_NOTHING = "0x7fd5a5a5u"


@dataclass(frozen=True)
class RowProgram:
    """A function's C++ for one choice of which arguments are tensors, vectors and scalars."""

    text: str
    tensors: int
    operands: int
    stages: int
    """Passes that reduce. Reductions that do not depend on each other share one."""
    reductions: int
    per_element: bool
    """Whether any result varies along the row."""

    @property
    def passes(self) -> int:
        return self.stages + self.per_element

    def header(self, params: Mapping[str, str]) -> str:
        """reduce/function.h, with the params that only this function has."""
        fields = "".join(f"  {kind} {name};\n" for name, kind in params.items())
        declaration = f"namespace rows {{\nstruct Params : Problem {{\n{fields}}};\n"
        return f'#pragma once\n{cpp.INCLUDE}\n#include "reduce/packet.h"\n\n{declaration}\n{self.text}}}\n'


@lru_cache(maxsize=256)
def program_of(
    function: RowFunction, tensors: tuple[str, ...], vectors: tuple[str, ...], mixed: int, as_floats: bool
) -> RowProgram:
    """The kernel's operands are the tensors and then the vectors. Its scalars keep the function's order.

    So do its outputs, but those that vary along the row come first.
    The last `mixed` vectors have another dtype than the row. With `as_floats`, the results are the same along
    the row, and are stored side by side in float32.
    """
    return _Writer(function, tensors, vectors, as_floats).program(mixed)


class _Writer:
    def __init__(
        self, function: RowFunction, tensors: Sequence[str], vectors: Sequence[str], as_floats: bool
    ) -> None:
        self._graph, self._roots, self._tensors = function.graph, function.roots, len(tensors)
        self._as_floats = as_floats
        self._operands = [function.parameters.index(name) for name in (*tensors, *vectors)]
        self._varying = function.varying((*tensors, *vectors))
        self._scalars = [index for index in range(len(function.parameters)) if index not in self._operands]
        self._names = {index: f"scalar{number}" for number, index in enumerate(self._scalars)}
        self._lines = [
            f"[[maybe_unused]] const float {name} = kd::read_scalar<float>(p.{name});"
            for name in self._names.values()
        ]
        self._lines.append("[[maybe_unused]] const int length = p.length;")
        changing = set(self._varying)
        for index, node in enumerate(self._graph.nodes):
            if node.op == "size":
                self._names[index] = "length"
            elif node.op == "partial" or (node.op not in REDUCTIONS and changing.intersection(node.args)):
                changing.add(index)
        self._changing = changing
        self._cpp = cpp.Writer(self._graph)

    def program(self, mixed: int) -> RowProgram:
        stages, first = self._stages(), 0
        for number, reductions in enumerate(stages):
            self._reduce(number, first, reductions)
            first += len(reductions)
        self._write()
        plain = len(self._operands) - mixed
        inputs = _choice("operand", (f"p.input{number}" for number in range(plain)), "nullptr")
        count = 1 if self._as_floats else len(self._roots)
        outputs = _choice("number", (f"p.output{number}" for number in range(count)), "nullptr")
        counts = _choice("stage", (str(len(reductions)) for reductions in stages), "0")
        text = [
            f"KD_DEVICE const Element* input(const Params& p, int operand) {{ return {inputs}; }}",
            f"KD_DEVICE Element* output(const Params& p, int number) {{ return {outputs}; }}",
            f"KD_DEVICE int stage_reductions(int stage) {{ return {counts}; }}",
            "template <int N>",
            "KD_DEVICE void read_mixed(const Params& p, int input, int at, kd::i64 stride, float (&to)[N]) {",
            *(
                f"  if (input == {number}) read_floats(to, p.input{number} + at * stride, stride);"
                for number in range(plain, len(self._operands))
            ),
            "}",
            "",
            "template <class Row>",
            "KD_DEVICE void row_function(const Params& p, Row& row) {",
            *cpp.indented(self._lines),
            "}\n",
        ]
        return RowProgram(
            text="\n".join(text),
            tensors=self._tensors,
            operands=len(self._operands),
            stages=len(stages),
            reductions=first,
            per_element=not self._varying.isdisjoint(self._roots),
        )

    def _stages(self) -> list[list[int]]:
        stages: list[list[int]] = []
        ready: dict[int, int] = {}  # How many stages must run before each node is known.
        for index in self._graph.needed(self._roots, self._names):
            node = self._graph.nodes[index]
            ready[index] = max((ready.get(arg, 0) for arg in node.args), default=0)
            if node.op in REDUCTIONS:
                if ready[index] == len(stages):
                    stages.append([])
                stages[ready[index]].append(index)
                ready[index] += 1
        return stages

    def _body(self, roots: Sequence[int], given: dict[int, str]) -> tuple[list[str], list[str]]:
        """The statements of a lambda, and its values of `roots`. What can be done once goes ahead of it."""
        known = self._names | given
        fixed = [index for index in self._graph.needed(roots, known) if index not in self._changing]
        hoisted, names = self._cpp.statements(fixed, known)
        self._lines += hoisted
        self._names = {index: name for index, name in names.items() if index not in given}
        lines, names = self._cpp.statements(roots, names)
        return lines, [names[root] for root in roots]

    def _element_body(self, roots: Sequence[int]) -> tuple[list[str], list[str], str]:
        """Also gives a bit for each operand that it reads."""
        needed = self._graph.needed(roots, self._names)
        reads = sum(1 << number for number, index in enumerate(self._operands) if index in needed)
        given = {index: f"v[{number}]" for number, index in enumerate(self._operands)}
        return *self._body(roots, given), f"{reads:#b}u"

    def _reduce(self, stage: int, first: int, reductions: Sequence[int]) -> None:
        lines, terms, reads = self._element_body([self._graph.nodes[index].args[0] for index in reductions])
        cases, totals = [], {}
        for number, (index, term) in enumerate(zip(reductions, terms, strict=True)):
            node, total = self._graph.nodes[index], f"totals{stage}[{number}]"
            if node.op == "reduce":  # An input may hold any NaN.
                term = f"{term} != {term} ? {cpp.literal(math.nan)} : {term}"
                total = f"(length ? {total} : {cpp.literal(self._graph.nodes[node.args[1]].number)})"
            lines.append(f"terms[{number}] = {term};")
            totals[index] = total
            case = self._combine(index)
            cases += case if index == reductions[-1] else [f"if (r == {number}) {{", *cpp.indented(case), "}"]
        identities = ", ".join(self._identity(index) for index in reductions)
        arguments = f"totals{stage}, terms{stage}, combine{stage}"
        self._lines += [
            *cpp.closure(f"terms{stage}", "const float* v, float* terms", lines),
            *cpp.closure(f"combine{stage}", "int r, float a, float b", cases),
            f"float totals{stage}[] = {{{identities}}};",
            f"if (!row.template reduce<{stage}, {first}, {reads}>({arguments})) return;",
            "",
        ]
        self._names |= totals

    def _identity(self, index: int) -> str:
        op = self._graph.nodes[index].op
        return f"kd::bit_cast<float>({_NOTHING})" if op == "reduce" else cpp.literal(IDENTITIES[op])

    def _combine(self, index: int) -> list[str]:
        node = self._graph.nodes[index]
        if node.op != "reduce":
            return [f"return {_COMBINE[node.op]};"]
        left, right = self._graph.partials(index)
        lines, (result,) = self._body(node.args[2:], {left: "a", right: "b"})
        no_a, no_b = (f"kd::bit_cast<kd::u32>({side}) == {_NOTHING}" for side in "ab")
        return [*lines, f"return {no_a} ? b : {no_b} ? a : {result};"]

    def _write(self) -> None:
        if varying := [root for root in self._roots if root in self._varying]:
            lines, results, reads = self._element_body(varying)
            lines += [f"results[{number}] = {result};" for number, result in enumerate(results)]
            self._lines += cpp.closure("compute", "const float* v, float* results", lines)
            self._lines.append(f"row.template write_elements<{reads}>(compute);")
        _, values, _ = self._element_body([root for root in self._roots if root not in self._varying])
        if self._as_floats:
            self._lines.append(f"row.write_floats({{{', '.join(values)}}});")
            return
        for number, value in enumerate(values, len(varying)):
            self._lines.append(f"row.template write_value<{number}>({value});")


def _choice(variable: str, values: Iterable[str], otherwise: str) -> str:
    return "".join(f"{variable} == {number} ? {value} : " for number, value in enumerate(values)) + otherwise
