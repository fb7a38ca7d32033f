"""Functions of one row, which may reduce it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.errors import InputError
from dispatcher.plugin import REAL_TYPES
from dispatcher.tracing import numeric, row_bounds
from dispatcher.tracing.derivatives import gradients
from dispatcher.tracing.graph import REDUCTIONS, Graph, Node, Untraceable
from dispatcher.tracing.intervals import Interval, with_nearest
from dispatcher.tracing.reference import estimate
from dispatcher.tracing.trace import name_of, refusal, trace
from dispatcher.tracing.values import Traced

MAX_PARAMETERS = 16
_NEGLIGIBLE = 2.0**-100


@dataclass(frozen=True)
class RowFunction:
    """A traced function whose first parameter is the row. Which others vary along it is up to each call."""

    function: Callable[..., Any] = field(compare=False)
    parameters: tuple[str, ...]
    defaults: Mapping[str, float]
    graph: Graph
    roots: tuple[int, ...]
    """The nodes of its results."""

    def __hash__(self) -> int:
        return hash((self.parameters, self.roots))

    def varying(self, tensors: Collection[str]) -> frozenset[int]:
        """The nodes that vary along the row if the parameters `tensors` do. Raises `InputError`."""
        if known := self._varying.get(tuple(tensors)):
            return known
        found = self.graph.varying(map(self.parameters.index, tensors))
        for index in self.graph.needed(self.roots):
            node = self.graph.nodes[index]
            if node.op not in REDUCTIONS and node.op != "size":
                continue
            if node.args[0] not in found:
                reason = "this value is the same along the row; reduce or measure one that varies, such as "
                raise refusal(self.function, node.place, reason + self.parameters[0])
            if found.intersection(node.args[1:]):
                reason = "the combining function uses a value that varies along the row; move that into "
                raise refusal(self.function, node.place, reason + "fn.reduce's first argument")
        return self._varying.setdefault(tuple(tensors), frozenset(found))

    @cached_property
    def _varying(self) -> dict[tuple[str, ...], frozenset[int]]:
        """Each new shape asks again."""
        return {}

    def gradients(self, seeds: Sequence[str], wanted: Sequence[str], tensors: Collection[str]) -> RowFunction:
        """The function that gives one row's share in the gradient of each `wanted` parameter.

        Its further parameters `seeds` are the gradients of the results, as tensors: where a result is the
        same along the row, so is its seed. `tensors` vary along the row. Raises `InputError`.
        """
        graph = Graph(limited=False, has_row=True)
        # Parameters are a graph's first nodes.
        parameters = (*self.parameters, *seeds)
        inputs = [Traced(graph, Node("input", "float", data=name)) for name in parameters]
        incoming = list(zip(graph.copy(self.graph, self.roots), inputs[-len(seeds) :], strict=True))
        varying = [*map(parameters.index, (*tensors, *seeds))]
        try:
            found = gradients(graph, incoming, [self.parameters.index(name) for name in wanted], varying)
        except Untraceable as error:
            raise InputError(f"cannot differentiate {name_of(self.function)}: {error}") from None
        roots = tuple(each.index for each in found)
        return RowFunction(self.function, parameters, self.defaults, graph, roots)

    def evaluate(
        self, arguments: Mapping[str, Any], depth: int
    ) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]]:
        """Each result in float64, how far the float32 C++ may be from it, and where that may not be finite.

        Arguments are floats, or arrays that float32 holds exactly. On its way into the result of a reduction,
        no element may pass through more than `depth` operations.
        """
        values = [numeric.floats(arguments[name]) for name in self.parameters]
        inputs = [Interval.point(v) if v.ndim else with_nearest(Interval.point(v)) for v in values]
        for value, interval, unstable in estimate(self.graph, self.roots, values, inputs, depth):
            with np.errstate(all="ignore"):
                error = interval.radius(value)
            if np.any(unstable):
                # Such an error is no rounding. Where it leaves no digit, a bound would only seem a check.
                error = np.where(
                    unstable & (error > np.maximum(np.abs(value) / 2, _NEGLIGIBLE)), np.inf, error
                )
            yield value, error, ~(np.isfinite(interval.low) & np.isfinite(interval.high))


def trace_row_function(function: Callable[..., Any]) -> RowFunction:
    """Raises `InputError` if the function cannot be traced."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise refusal(function, "", "it has no signature; wrap it, as in `lambda x: fn.exp(x)`") from None
    if not 1 <= len(parameters) <= MAX_PARAMETERS:
        reason = f"it has {len(parameters)} parameters; expected the row and up to {MAX_PARAMETERS - 1} more"
        raise refusal(function, "", reason)
    defaults = {}
    for position, (name, parameter) in enumerate(parameters.items()):
        default = parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise refusal(function, "", f"it takes {parameter}; name each parameter")
        if default is not parameter.empty and position:
            if isinstance(default, bool) or not isinstance(default, REAL_TYPES) or math.isnan(default):
                raise refusal(
                    function, "", f"{name} defaults to {default!r:.60}; give it a number, or nothing"
                )
            defaults[name] = float(default)
    graph, roots = trace(function, dict.fromkeys(parameters, "float"), "float", has_row=True)
    for index in graph.needed(roots):
        if graph.nodes[index].op == "reduce" and (law := row_bounds.broken_law(graph, index)):
            raise refusal(function, graph.nodes[index].place, law)
    return RowFunction(function, tuple(parameters), defaults, graph, roots)
