"""Functions of one element, such as attention's `score_mod` and `mask_mod`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dispatcher.tracing import cpp, numeric, ranges
from dispatcher.tracing.derivatives import gradients
from dispatcher.tracing.faults import fault_of
from dispatcher.tracing.graph import Graph, Kind, Untraceable
from dispatcher.tracing.intervals import Interval
from dispatcher.tracing.reference import estimate
from dispatcher.tracing.trace import refusal, trace
from dispatcher.tracing.values import Traced, constant, select


@dataclass(frozen=True)
class ElementFunction:
    """A traced function. Its integer parameters are indices, from 0 up to 2^29."""

    function: Callable[..., Any] = field(compare=False)
    parameters: Mapping[str, Literal["float", "int"]]
    _graph: Graph
    _root: int
    tensors: Mapping[str, int] = field(default_factory=dict)
    """Its further parameters, with their ranks."""

    def __hash__(self) -> int:
        return hash((*self.parameters, self._root))

    @cached_property
    def derivative(self) -> ElementFunction:
        """By its first parameter, as a function of the same parameters."""
        graph, root = self._copy()
        (slope,) = gradients(graph, [(root, constant(graph, 1.0))], [0])
        return replace(self, _graph=graph, _root=slope.index)

    @cached_property
    def fault(self) -> ElementFunction | None:
        """Where its result rests on an index outside a tensor, whatever its float parameters are."""
        graph, root = self._copy()
        floats = [index for index, kind in enumerate(self.parameters.values()) if kind == "float"]
        fault = fault_of(graph, root, floats)
        return None if fault is None else replace(self, _graph=graph, _root=fault.index)

    @cached_property
    def nan_on_fault(self) -> ElementFunction:
        if self.fault is None:
            return self
        graph, fault = self.fault._copy()
        (root,) = graph.copy(self._graph, [self._root])
        condition, value = (Traced(graph, graph.nodes[index]) for index in (fault, root))
        return replace(self, _graph=graph, _root=select(condition, math.nan, value).index)

    def _copy(self) -> tuple[Graph, int]:
        graph = Graph(limited=False)
        inputs = range(len(self.parameters) + len(self.tensors))
        return graph, graph.copy(self._graph, [*inputs, self._root])[-1]

    def cpp(self, name: str, slots: Mapping[str, str] | None = None) -> str:
        """Its definition under that name, after the `#include` that it needs; for the top level of a file.

        With `slots`, it first takes a kernel's params. A tensor is the one of its slot's name there, with the
        arrays `_shape` and `_strides` beside it.
        """
        writer, (known, tables) = cpp.Writer(self._graph), self._inputs(slots or {})
        signature = [f"{kind} {parameter}" for parameter, kind in self.parameters.items()]
        lines, names = writer.statements([self._root], known)
        body = [*lines, f"return {names[self._root]};"]
        if cpp.is_long(body):
            body = [*cpp.closure("compute", "", body), "return compute();"]
        includes = [cpp.INCLUDE, *['#include "arch/table.h"'] * bool(tables)]
        template, params = ("", []) if slots is None else ("template <class P>\n", ["const P& p"])
        opening = f"{template}KD_DEVICE {writer.type(self._root)} {name}({', '.join(params + signature)}) {{"
        return "\n".join([*includes, "", opening, *cpp.indented([*tables, *body]), "}\n"])

    def bounds_cpp(self, name: str, slots: Mapping[str, str], ranged: Collection[str]) -> str:
        """As `cpp`, for a function of a whole wave that takes `Bounds` for some indices and gives its own."""
        known, tables = self._inputs(slots)
        body = ranges.statements(self._graph, self._root, known, [i for i in known if known[i] in ranged])
        signature = "".join(
            f", {'kd::Bounds<int>' if parameter in ranged else kind} {parameter}"
            for parameter, kind in self.parameters.items()
        )
        opening = f"template <class P>\nKD_DEVICE auto {name}(const P& p{signature}) {{"
        return "\n".join([cpp.INCLUDE, *ranges.INCLUDES, "", opening, *cpp.indented([*tables, *body]), "}\n"])

    def _inputs(self, slots: Mapping[str, str]) -> tuple[dict[int, str], list[str]]:
        """Their names in the C++, and the lines that define the tensors."""
        own = [slots[tensor] for tensor in self.tensors]
        tables = [f"[[maybe_unused]] const kd::Table {s}(p.{s}, p.{s}_shape, p.{s}_strides);" for s in own]
        return dict(enumerate([*self.parameters, *own])), tables

    def depends_on(self, parameter: str) -> bool:
        return list(self.parameters).index(parameter) in self._graph.needed([self._root])

    def index_ranges(
        self, extents: Mapping[str, int], values: Mapping[str, tuple[int, int]]
    ) -> Iterator[tuple[str, int, int, int]]:
        """A tensor, an axis, and two ends for each index into it. `values` are those of integer tensors."""
        known = {name: (0, int(extent) - 1) for name, extent in extents.items()} | dict(values)
        found = cpp.integer_ranges(self._graph, known)
        for name, axis, index in self._indices():
            yield name, axis, *found[index]

    def strays(self, indices: Mapping[str, Any], tensors: Mapping[str, Any]) -> list[tuple[str, int, Any]]:
        """A tensor, an axis and the values of each index that leaves it, whether or not that is a fault."""
        places = self._indices()
        values = self._exact([index for *_, index in places], indices, tensors)
        return [
            (name, axis, value)
            for (name, axis, _), value in zip(places, values, strict=True)
            if value.size and not 0 <= value.min() <= value.max() < tensors[name].shape[axis]
        ]

    def exact(self, indices: Mapping[str, Any], tensors: Mapping[str, Any]) -> Any:
        """The result with no bound, where it depends on no float parameter. It has only axes that matter."""
        return self._exact([self._root], indices, tensors)[0]

    def _exact(
        self, roots: Sequence[int], indices: Mapping[str, Any], tensors: Mapping[str, Any]
    ) -> list[Any]:
        known = [*map(indices.get, self.parameters), *map(tensors.get, self.tensors)]
        nodes = self._graph.nodes
        with np.errstate(all="ignore"):
            return self._graph.compute(
                roots,
                dict(enumerate(known)),
                lambda index, found: numeric.step(nodes[index], [found[arg] for arg in nodes[index].args]),
            )

    def _indices(self) -> list[tuple[str, int, int]]:
        loads = _loads(self._graph, self._root)
        return [(name, axis, index) for name, indices in loads for axis, index in enumerate(indices)]

    def evaluate(
        self,
        values: Sequence[NDArray[Any]],
        errors: Sequence[NDArray[Any] | float],
        tensors: Mapping[str, Any] | None = None,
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
            arrays += [(tensors or {})[name] for name in self.tensors]
            inputs += map(Interval.point, arrays[len(inputs) :])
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
    tensors: Mapping[str, Kind] | None = None,
) -> ElementFunction:
    """Traces a function that takes `parameters` in order, by any names, and then `tensors` of those kinds.

    Raises `InputError` if it cannot.
    """
    graph, (root,) = trace(function, parameters, result, tensors=tensors)
    loads, ranks = _loads(graph, root), {}
    for name in tensors or {}:
        counts = sorted({len(indices) for each, indices in loads if each == name})
        if len(counts) != 1:
            found = f"with {' and with '.join(map(str, counts))} indices" if counts else "nowhere"
            raise refusal(function, "", f"it reads {name} {found}; expected one index for each of its axes")
        ranks[name] = counts[0]
    traced = ElementFunction(function, dict(parameters), graph, root, ranks)
    try:
        _ = ranks and traced.fault
    except Untraceable as error:
        raise refusal(function, "", error) from None
    return traced


def _loads(graph: Graph, root: int) -> list[tuple[str, tuple[int, ...]]]:
    """Each one's tensor and indices."""
    nodes = (graph.nodes[index] for index in graph.needed([root]))
    return [(graph.nodes[node.args[0]].data, node.args[1:]) for node in nodes if node.op == "load"]
