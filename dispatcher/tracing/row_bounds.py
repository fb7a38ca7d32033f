"""Interval arithmetic for reductions, whose order is the kernel's to choose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dispatcher.tracing import numeric
from dispatcher.tracing.graph import REDUCTIONS, Graph
from dispatcher.tracing.intervals import FLOAT_MAX, ROUNDOFF, Interval, enclose, hull, rounded, select, step


def enclose_row(graph: Graph, root: int, inputs: Sequence[Interval], depth: int) -> Interval:
    """The interval of `root`. See `RowFunction.evaluate` for `depth`."""

    def rule(index: int, found: Mapping[int, Interval]) -> Interval | None:
        node = graph.nodes[index]
        operands = node.args[:1] if node.op == "reduce" else node.args
        if node.op == "partial" or any(arg not in found for arg in operands):
            return None  # Part of a combining function.
        if node.op == "size":
            return Interval.point(np.int64(np.shape(found[node.args[0]].low)[-1]))
        if node.op == "reduce":
            return _Combiner(graph, index, found).fold(found[node.args[0]], depth)
        if node.op in REDUCTIONS:
            return _builtin(node.op, found[node.args[0]], depth)
        return step(node, [found[arg] for arg in node.args])

    return enclose(graph, root, dict(enumerate(inputs)), rule)


def _builtin(op: str, x: Interval, depth: int) -> Interval:
    if op != "sum":
        ufunc, initial = (np.maximum, -np.inf) if op == "max_of" else (np.minimum, np.inf)
        ends = [ufunc.reduce(end, axis=-1, keepdims=True, initial=initial) for end in x.ends]
        return Interval(ends[0], ends[-1])
    low, high = rounded(x, depth * ROUNDOFF)
    # Some order may overflow on the way, although the sum does not.
    falls = np.minimum(low, 0).sum(axis=-1, keepdims=True) < -FLOAT_MAX
    rises = np.maximum(high, 0).sum(axis=-1, keepdims=True) > FLOAT_MAX
    low, high = (end.sum(axis=-1, keepdims=True) for end in (low, high))
    return Interval(np.where(falls, -np.inf, low), np.where(rises, np.inf, high))


class _Combiner:
    """The user's combining function of a `reduce` node, given the values that it captures."""

    def __init__(self, graph: Graph, index: int, captured: Mapping[int, Interval]) -> None:
        self._graph, self._captured, self._partials = graph, captured, graph.partials(index)
        _, identity, self._result = graph.nodes[index].args
        self.identity = graph.nodes[identity].number

    def __call__(self, a: Interval, b: Interval) -> Interval:
        known = {**self._captured, **dict(zip(self._partials, (a, b), strict=True))}
        return enclose(self._graph, self._result, known)

    def fold(self, x: Interval, depth: int) -> Interval:
        """Along one tree, with each rounding counted `depth` times to cover the other orders.

        Plain interval arithmetic would grow without bound where the function uses an operand twice, so it is
        taken at the corners: over intervals this narrow it is monotonic in each operand.
        """
        if np.shape(x.low)[-1] == 0:
            return Interval.single(self.identity)
        x = self._merge(Interval.point(np.full_like(x.low, self.identity)), x, depth)
        while x.low.shape[-1] > 1:
            (a_low, b_low), (a_high, b_high) = (numeric.halves(end, self.identity) for end in x)
            x = self._merge(Interval(a_low, a_high), Interval(b_low, b_high), depth)
        return x

    def _merge(self, a: Interval, b: Interval, depth: int) -> Interval:
        ends: list[Any] = []
        for left in a.ends:
            for right in b.ends:
                low, high = self(Interval.point(left), Interval.point(right))
                spread = np.where(low == high, 0.0, (high - low) * (depth / 2))
                idle = Interval.point((left == self.identity) & (right == self.identity))
                ends += select(idle, Interval.single(self.identity), Interval(low - spread, high + spread))
        return hull(ends)


def broken_law(graph: Graph, index: int) -> str | None:
    """Why the result of a `reduce` node would depend on the order, if a few positive numbers show it."""
    stand_ins = ("input", "size", *REDUCTIONS)
    captured = {
        i: Interval.point(np.int64(2) if node.kind == "int" else np.float64(2))
        for i, node in enumerate(graph.nodes[:index])
        if node.op in stand_ins
    }
    combine = _Combiner(graph, index, captured)
    a, b, c = (Interval.point(np.array(v)) for v in ([0.25, 3.0, 0.5], [0.75, 1.5, 0.125], [0.375, 7.0, 2.0]))
    identity = Interval.single(combine.identity)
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
    once = combine(ab, identity)
    if _differ(once, combine(once, identity)):
        return f"the identity {combine.identity} changes what it is combined with; give one that does not"
    return None


def _differ(a: Interval, b: Interval) -> bool:
    return bool(np.any((a.high < b.low) | (b.high < a.low)))
