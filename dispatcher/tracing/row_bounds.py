"""Interval arithmetic for reductions, whose order is the kernel's to choose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dispatcher.tracing import intervals, numeric
from dispatcher.tracing.graph import Graph
from dispatcher.tracing.intervals import FLOAT_MAX, ROUNDOFF, Interval, hull, rounded, select
from dispatcher.tracing.reductions import stand_ins


def step(graph: Graph, index: int, found: Mapping[int, Interval], depth: int, single: bool) -> Interval:
    """As `intervals.step`, for a reduction or the row's size. See `RowFunction.evaluate` for `depth`."""
    node = graph.nodes[index]
    x = found[node.args[0]]
    if node.op == "size":
        return Interval.point(numeric.apply("size", x.low))
    if node.op == "reduce":
        return _Combiner(graph, index, found).fold(x, depth) if np.shape(x.low)[-1] else found[node.args[1]]
    if node.op == "sum":
        return _float32_sum(x, depth) if single else _sum(x, depth)
    ends = [numeric.apply(node.op, end) for end in x.ends]
    return Interval(ends[0], ends[-1])


def _total(terms: Any) -> Any:
    return numeric.apply("sum", terms)


def _sum(x: Interval, depth: int) -> Interval:
    low, high = rounded(x, depth * ROUNDOFF)
    # Some order may overflow on the way, although the sum does not.
    falls, rises = _total(np.minimum(low, 0)) < -FLOAT_MAX, _total(np.maximum(high, 0)) > FLOAT_MAX
    return Interval(np.where(falls, -np.inf, _total(low)), np.where(rises, np.inf, _total(high)))


def _float32_sum(x: Interval, depth: int) -> Interval:
    """No order rounds where the terms are multiples of a power of two, and add up to under 2^24 of it."""
    size = _total(np.abs(x.low))
    units = np.ldexp(x.low, 24 - np.frexp(size)[1])
    exact = ((x.low == x.high) & (units == np.rint(units))).all(axis=-1, keepdims=True) & (size <= FLOAT_MAX)
    return select(Interval.point(exact), Interval.point(_total(x.low)), _sum(x, depth))


class _Combiner:
    """The user's combining function of a `reduce` node, given the values that it captures."""

    def __init__(self, graph: Graph, index: int, captured: Mapping[int, Interval]) -> None:
        self._graph, self._captured, self._partials = graph, captured, graph.partials(index)
        self._result = graph.nodes[index].args[2]

    def __call__(self, a: Interval, b: Interval) -> Interval:
        def rule(index: int, found: Mapping[int, Interval]) -> Interval:
            node = self._graph.nodes[index]
            return intervals.step(node, [found[arg] for arg in node.args])

        known = {**self._captured, **dict(zip(self._partials, (a, b), strict=True))}
        with np.errstate(all="ignore"):
            return self._graph.compute([self._result], known, rule)[0]

    def fold(self, x: Interval, depth: int) -> Interval:
        """Along one tree, with each rounding counted `depth` times to cover the other orders.

        Plain interval arithmetic would grow without bound where the function uses an operand twice, so it is
        taken at the corners: over intervals this narrow it is monotonic in each operand.
        """

        def merge(a: Any, b: Any) -> Any:
            ends = []
            for left in a[:1] if np.array_equal(*a) else a:
                for right in b[:1] if np.array_equal(*b) else b:
                    low, high = self(Interval.point(left), Interval.point(right))
                    spread = np.where(low == high, 0.0, (high - low) * (depth / 2))
                    ends += [low - spread, high + spread]
            return np.stack(np.broadcast_arrays(*hull(ends), a[0])[:2])

        # The two ends travel as one array, ahead of the axes that a captured value may bring.
        axes = max(np.ndim(value.low) for value in self._captured.values())
        both = np.stack(np.broadcast_arrays(*x, np.zeros((1,) * axes))[:2])
        return Interval(*numeric.fold(both, merge, np.nan))


def broken_law(graph: Graph, index: int) -> str | None:
    """Why the result of a `reduce` node would depend on the order, if a few positive numbers show it."""
    captured = {node: Interval.point(value) for node, value in stand_ins(graph).items()}
    combine = _Combiner(graph, index, captured)
    a, b, c = (Interval.point(np.array(v)) for v in ([0.25, 3.0, 0.5], [0.75, 1.5, 0.125], [0.375, 7.0, 2.0]))
    ab = combine(a, b)
    laws = {
        "combine(a, b) differs from combine(b, a)": (ab, combine(b, a)),
        "combine(combine(a, b), c) differs from combine(a, combine(b, c))": (
            combine(ab, c),
            combine(a, combine(b, c)),
        ),
    }
    for law, (left, right) in laws.items():
        if _differ(left, right):
            return (
                f"{law}, and the kernel combines in any order; "
                "move the work on single elements into fn.reduce's first argument"
            )
    return None


def _differ(a: Interval, b: Interval) -> bool:
    return bool(np.any((a.high < b.low) | (b.high < a.low)))
