"""Functions of one element, such as attention's `score_mod` and `mask_mod`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dispatcher.tracing import cpp, numeric
from dispatcher.tracing.derivatives import gradients
from dispatcher.tracing.graph import Graph
from dispatcher.tracing.intervals import Interval
from dispatcher.tracing.reference import estimate
from dispatcher.tracing.trace import trace
from dispatcher.tracing.values import constant


@dataclass(frozen=True)
class ElementFunction:
    """A traced function. Its integer parameters are indices, from 0 up to 2^29."""

    function: Callable[..., Any] = field(compare=False)
    parameters: Mapping[str, Literal["float", "int"]]
    _graph: Graph
    _root: int

    def __hash__(self) -> int:
        return hash((*self.parameters, self._root))

    @cached_property
    def derivative(self) -> ElementFunction:
        """By its first parameter, as a function of the same parameters."""
        graph = Graph(limited=False)
        *_, root = graph.copy(self._graph, [*range(len(self.parameters)), self._root])
        (slope,) = gradients(graph, [(root, constant(graph, 1.0))], [0])
        return replace(self, _graph=graph, _root=slope.index)

    def cpp(self, name: str) -> str:
        """Its definition under that name, after the `#include` that it needs; for the top level of a file."""
        writer = cpp.Writer(self._graph)
        lines, names = writer.statements([self._root], dict(enumerate(self.parameters)))
        signature = ", ".join(f"{kind} {parameter}" for parameter, kind in self.parameters.items())
        body = [*lines, f"return {names[self._root]};"]
        if cpp.is_long(body):
            body = [*cpp.closure("compute", "", body), "return compute();"]
        opening = f"KD_DEVICE {writer.type(self._root)} {name}({signature}) {{"
        return "\n".join([cpp.INCLUDE, "", opening, *cpp.indented(body), "}\n"])

    def evaluate(
        self, values: Sequence[NDArray[Any]], errors: Sequence[NDArray[Any] | float]
    ) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """The result in float64, and how far the C++ may be from it when its inputs are off by `errors`.

        There is one value and one error for each parameter; the errors of integers are not read. Both results
        have the shape that the values broadcast to, and may be read-only. A condition's bound is 1 where it
        may come out either way, else 0. Comparisons are decided as float32 decides them.
        """
        arrays, inputs = [], []
        with np.errstate(all="ignore"):
            for kind, value, error in zip(self.parameters.values(), values, errors, strict=True):
                array = np.asarray(value, np.int64 if kind == "int" else np.float64)
                exact = kind == "int" or not np.any(error)
                arrays.append(array)
                inputs.append(Interval.point(array) if exact else Interval(array - error, array + error))
            ((result, interval, _),) = estimate(self._graph, [self._root], arrays, inputs)
            if self._graph.nodes[self._root].kind == "bool":
                bound = numeric.floats(interval.low != interval.high)
            else:
                bound = interval.radius(result)
        shape = np.broadcast_shapes(bound.shape, *map(np.shape, values))
        return np.broadcast_to(result, shape), np.broadcast_to(bound, shape)


def trace_element_function(
    function: Callable[..., Any],
    parameters: Mapping[str, Literal["float", "int"]],
    result: Literal["float", "bool"],
) -> ElementFunction:
    """Traces a function that takes `parameters` in order, by any names. Raises `InputError` if it cannot."""
    graph, (root,) = trace(function, parameters, result)
    return ElementFunction(function, dict(parameters), graph, root)
