"""Records reductions over the row."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.plugin import REAL_TYPES
from dispatcher.tracing import numeric
from dispatcher.tracing.graph import REDUCTIONS, Graph, Node, Untraceable
from dispatcher.tracing.trace import user_line
from dispatcher.tracing.values import Traced, constant, convert, lift, select

_BUILTIN_FOR = {"add": "sum", "max": "max_of", "min": "min_of"}


def rows(x: Any) -> NDArray[np.float64]:
    """The operand of a reduction that is computed rather than traced."""
    array = numeric.floats(x)
    if array.ndim == 0:
        raise Untraceable("a number is no row; reductions and fn.size take a value that varies along the row")
    return array


def _record(op: str, x: Traced, *more: Traced, data: Any = None) -> Traced:
    args = tuple(value.index for value in (convert(x, "float"), *more))
    place = user_line(traceback.extract_stack())
    return Traced(x.graph, Node(op, "int" if op == "size" else "float", args, data, place))


def _require_row(graph: Graph) -> None:
    if not graph.has_row:
        raise Untraceable("this function sees one element, so it has no row to reduce or to measure")
    if graph.combining:
        raise Untraceable("a combining function cannot reduce; compute that value before fn.reduce")


def size(x: Traced) -> Traced:
    if not x.graph.combining:
        _require_row(x.graph)
    return _record("size", x)


def builtin(op: str, x: Traced) -> Traced:
    _require_row(x.graph)
    return _record(op, x)


def custom(x: Traced, combine: Callable[[Any, Any], Any], identity: Any) -> Traced:
    graph = x.graph
    _require_row(graph)
    if not isinstance(identity, REAL_TYPES) or math.isnan(identity):
        raise Untraceable(f"the identity is {identity!r:.60}; expected a number")
    first = len(graph.nodes)
    a, b = (Traced(graph, Node("partial", "float", data=first + side)) for side in (0, 1))
    graph.combining = True
    result = convert(lift(combine(a, b), x)[0], "float")
    graph.combining = False
    op = _BUILTIN_FOR.get(result.node.op)
    if op and sorted(result.node.args) == [a.index, b.index]:
        total = _record(op, x)
        return total if identity == numeric.IDENTITIES[op] else select(size(x) == 0, float(identity), total)
    (both,) = tried(graph, [result.index], dict.fromkeys((a.index, b.index), np.float64(identity)))
    if np.isnan(both):  # As in a log-sum-exp, of which a masked row has many such pairs.
        result = select((a == identity) & (b == identity), float(identity), result)
    return _record("reduce", x, constant(graph, float(identity)), result, data=first)


def tried(graph: Graph, roots: Sequence[int], partials: Mapping[int, Any]) -> list[Any]:
    """The values of a combining function's nodes, with stand-ins for what it captures."""

    def step(index: int, found: Mapping[int, Any]) -> Any:
        return numeric.step(graph.nodes[index], [found[arg] for arg in graph.nodes[index].args])

    with np.errstate(all="ignore"):
        return graph.compute(roots, {**stand_ins(graph), **partials}, step)


def stand_ins(graph: Graph) -> dict[int, Any]:
    """A number for all that a combining function may capture, so that it can be tried before any call."""
    return {
        index: np.int64(2) if node.kind == "int" else np.float64(2)
        for index, node in enumerate(graph.nodes)
        if node.op in ("input", "size", *REDUCTIONS)
    }
