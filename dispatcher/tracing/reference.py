"""A traced function's result, and where a kernel's may lie.

Both come from the graph, which holds the values that the function captured, and neither from its C++.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dispatcher.tracing import intervals, numeric, row_bounds
from dispatcher.tracing.graph import REDUCTIONS, Graph
from dispatcher.tracing.intervals import Interval

_SENSITIVE_ARGUMENT = {"div": 1, "rsqrt": 0, "log": 0, "pow": 0}


class Estimate(NamedTuple):
    value: Any
    """In float64, but with each comparison decided as float32 decides it."""
    interval: Interval
    """Holds that value, and a kernel's."""
    unstable: Any
    """By row: whether a comparison is too close to call, or a divisor or the like has no certain digit."""


def estimate(
    graph: Graph, roots: Sequence[int], values: Sequence[Any], inputs: Sequence[Interval], depth: int = 0
) -> list[Estimate]:
    """`inputs` hold the parameters' `values` and a kernel's. See `RowFunction.evaluate` for `depth`."""
    with np.errstate(all="ignore"):
        decisions = _decide(graph, roots, inputs, depth)
        enclosures, unstable = _enclose(graph, roots, dict(enumerate(inputs)) | decisions, depth)
        for decision in decisions.values():
            unstable = unstable | _in_row(decision.low != decision.high)
        known, estimates = dict(enumerate(values)), []
        results = _compute(graph, roots, known, decisions)
        for root, value, interval in zip(roots, results, enclosures, strict=True):
            if decisions and graph.nodes[root].kind == "float":
                # The branch that float32 takes may be undefined in float64, as the root of a tiny difference.
                undefined = ~np.isfinite(value) & (interval.low != interval.high)
                if undefined.any():
                    value = np.where(undefined, _compute(graph, [root], known, {})[0], value)
            estimates.append(Estimate(value, interval, unstable))
    return estimates


def _step(graph: Graph, index: int, found: Mapping[int, Interval], depth: int, single: bool) -> Interval:
    node = graph.nodes[index]
    if node.op in REDUCTIONS or node.op == "size":
        return row_bounds.step(graph, index, found, depth, single)
    return intervals.step(node, [found[arg] for arg in node.args], single)


def _decide(
    graph: Graph, roots: Sequence[int], inputs: Sequence[Interval], depth: int
) -> dict[int, Interval]:
    """The comparisons of floats. Most of float32 arithmetic has one right result, so few are in doubt."""
    nodes, inner = graph.nodes, graph.combining_nodes(roots)
    comparisons = [
        index
        for index in graph.needed(roots)
        if nodes[index].op in ("lt", "le", "eq")
        and nodes[nodes[index].args[0]].kind == "float"
        and index not in inner
    ]
    known = {
        index: intervals.nearest(inputs[index]) if nodes[index].kind == "float" else inputs[index]
        for index in graph.needed(comparisons)
        if nodes[index].op == "input"
    }
    found = graph.compute(comparisons, known, lambda index, found: _step(graph, index, found, depth, True))
    return dict(zip(comparisons, found, strict=True))


def _enclose(
    graph: Graph, roots: Sequence[int], known: Mapping[int, Interval], depth: int
) -> tuple[list[Interval], Any]:
    unstable: Any = False

    def rule(index: int, found: Mapping[int, Interval]) -> Interval:
        nonlocal unstable
        node = graph.nodes[index]
        if node.op in _SENSITIVE_ARGUMENT:
            least, most = intervals.magnitude(found[node.args[_SENSITIVE_ARGUMENT[node.op]]])
            unstable = unstable | _in_row(most > 2 * least)
        return _step(graph, index, found, depth, False)

    return graph.compute(roots, known, rule), unstable


def _compute(
    graph: Graph, roots: Sequence[int], known: Mapping[int, Any], decisions: Mapping[int, Interval]
) -> list[Any]:
    def rule(index: int, found: Mapping[int, Any]) -> Any:
        node = graph.nodes[index]
        if node.op == "reduce":
            left, right = graph.partials(index)
            return numeric.fold(
                found[node.args[0]],
                lambda a, b: _compute(graph, node.args[2:], {**found, left: a, right: b}, decisions)[0],
                graph.nodes[node.args[1]].number,
            )
        value = numeric.step(node, [found[arg] for arg in node.args])
        return value & decisions[index].high | decisions[index].low if index in decisions else value

    return graph.compute(roots, known, rule)


def _in_row(condition: Any) -> Any:
    return np.atleast_1d(condition).any(axis=-1, keepdims=True)
