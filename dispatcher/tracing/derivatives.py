"""Differentiates a graph in reverse mode. The derivatives are further nodes, so they get C++ and a bound too.

Where a function has a corner, the choice is PyTorch's: `abs` has the slope 0 at 0, and equal maxima share.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dispatcher.tracing import fn
from dispatcher.tracing.graph import Graph, Untraceable
from dispatcher.tracing.intervals import FLOAT_MAX
from dispatcher.tracing.reductions import stand_ins, tried
from dispatcher.tracing.values import Traced, constant


def _power_by_base(g: Traced, y: Traced, a: Traced, b: Traced) -> Any:
    if b.node.op == "constant":
        return g * (b.node.number * a ** (b.node.number - 1)) if b.node.number else 0.0 * g
    return g * fn.where(b == 0, 0.0, b * a ** (b - 1))


def _exp(g: Traced, y: Traced, _: Traced) -> Any:
    return g * fn.minimum(y, FLOAT_MAX)  # In a saturated sigmoid, `y` overflows and `g` is 0.


_PRODUCT = (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
_SHARE = (lambda g, y, a, b: fn.where(a == b, 0.5 * g, g),) * 2
_EXTREME = (lambda g, y, a: g / fn.sum(fn.where(a == y, 1.0, 0.0)),)
# For each argument: its gradient, from the result's gradient `g`, the result `y` and the arguments.
_RULES: dict[str, Sequence[Callable[..., Any]]] = {
    "add": (lambda g, *_: g,) * 2,
    "sub": (lambda g, *_: g, lambda g, *_: -g),
    "mul": _PRODUCT,
    "fusable_mul": _PRODUCT,
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "pow": (_power_by_base, lambda g, y, a, b: g * fn.where((a == 0) & (b >= 0), 0.0, y * fn.log(a))),
    "neg": (lambda g, *_: -g,),
    "abs": (lambda g, y, a: fn.where(a == 0, 0.0, fn.where(a < 0, -g, g)),),
    "max": _SHARE,
    "min": _SHARE,
    "exp": (_exp,),
    "fast_exp": (_exp,),
    "log": (lambda g, y, a: g / a,),
    "sqrt": (lambda g, y, a: g * (0.5 / y),),
    "rsqrt": (lambda g, y, a: g * y * y * (-0.5 * y),),
    "tanh": (lambda g, y, a: g * (1.0 - y * y),),
    "where": (lambda g, *_: g,) * 3,
    "sum": (lambda g, *_: g,),
    "max_of": _EXTREME,
    "min_of": _EXTREME,
}


class _Flow(NamedTuple):
    """A gradient on its way to a node."""

    value: Traced
    taken: Traced | None = None
    """Where the node has a say. Elsewhere `value` may be NaN, as in a branch that `where` leaves out."""

    def settled(self) -> Traced:
        return self.value if self.taken is None else fn.where(self.taken, self.value, 0.0)

    def plus(self, other: _Flow) -> _Flow:
        taken = None if self.taken is None or other.taken is None else self.taken | other.taken
        return _Flow(self.settled() + other.settled(), taken)


def _taken(y: Traced, args: Sequence[Traced], position: int) -> Any:
    """Where the result is that argument, if the operation chooses; else None."""
    match y.node.op:
        case "where":
            return args[0] if position == 1 else ~args[0]
        case "max":
            return ~(args[position] < args[1 - position])
        case "min":
            return ~(args[position] > args[1 - position])
        case "max_of" | "min_of":
            return args[0] == y
    return None


def gradients(
    graph: Graph, seeds: Sequence[tuple[int, Traced]], inputs: Sequence[int], varying: Collection[int] = ()
) -> list[Traced]:
    """The gradient of each of `inputs`, given each result and its gradient. It adds nodes to the graph.

    `varying` are the parameters that vary along the row. Another's gradient is summed over the row.
    """
    order, moved = graph.needed(root for root, _ in seeds), set(inputs)
    for index in order:
        if graph.nodes[index].kind == "float" and moved.intersection(graph.nodes[index].args):
            moved.add(index)
    flows: dict[int, _Flow] = {}

    def add(arrivals: Iterable[tuple[int, _Flow]]) -> None:
        for node, flow in arrivals:
            flows[node] = flows[node].plus(flow) if node in flows else flow

    add((root, _Flow(seed)) for root, seed in seeds if root in moved)
    for index in reversed(order):
        if index in flows and graph.nodes[index].args:
            add(_flows_into(_at(graph, index), flows[index], moved, varying))
    return [flows[index].settled() if index in flows else constant(graph, 0.0) for index in inputs]


def _at(graph: Graph, index: int) -> Traced:
    return Traced(graph, graph.nodes[index])


def _flows_into(
    y: Traced, flow: _Flow, moved: Collection[int], varying: Collection[int]
) -> Iterator[tuple[int, _Flow]]:
    args = [_at(y.graph, arg) for arg in y.node.args]
    for position, arg in enumerate(args):
        if arg.index not in moved:
            continue
        value, taken = _RULES[y.node.op][position](flow.value, y, *args), _taken(y, args, position)
        if flow.taken is not None:
            taken = flow.taken if taken is None else flow.taken & taken
        onward = _Flow(value, taken)
        if varying and arg.index not in (along := y.graph.varying(varying)) and y.index in along:
            terms = onward.settled()
            varies = terms.index in y.graph.varying(varying)
            onward = _Flow(fn.sum(terms) if varies else terms * fn.size(y))
        yield arg.index, onward


def _combined(g: Traced, y: Traced, x: Traced, identity: Traced, result: Traced) -> Any:
    """For an associative f with the total y, dy/dx = f_a(x, y) / f_b(x, y), which needs no other element.

    Where f_b is 0, x swallows all others, as 0 does in a product. It then counts only if it is alone in that.
    """
    graph, partials = y.graph, y.graph.partials(y.index)
    slopes = [each.index for each in gradients(graph, [(result.index, constant(graph, 1.0))], partials)]
    _expect_smooth(graph, partials, identity.node.number, [result.index, *slopes])

    def slopes_at(other: Traced) -> list[Traced]:
        given = {index: index for index in stand_ins(graph)} | {
            partials[0]: x.index,
            partials[1]: other.index,
        }
        return [_at(graph, index) for index in graph.copy(graph, slopes, given)]

    by_x, by_total = slopes_at(y)
    swallows = by_total == 0
    others = Traced(graph, replace(y.node, args=(fn.where(swallows, identity, x).index, *y.node.args[1:])))
    alone = fn.where(fn.sum(swallows) == 1, slopes_at(others)[0], 0.0)
    return g * fn.where(swallows, alone, by_x / by_total)


def _expect_smooth(graph: Graph, partials: Sequence[int], identity: float, roots: Sequence[int]) -> None:
    """`roots` are a combining function and its two slopes, which a few numbers put to the test."""
    a, b = np.array([0.25, 0.625, 0.375]), np.array([0.75, 0.125, identity])
    combined, *slopes = tried(graph, roots, dict(zip(partials, (a, b), strict=True)))
    if not all(np.broadcast_to(slope, 3)[:2].all() for slope in slopes):
        raise Untraceable("fn.reduce's combining function chooses between its values; use fn.max or fn.min")
    if not np.isclose(np.broadcast_to(combined, 3)[2], a[2]):
        raise Untraceable("fn.reduce's identity changes what it is combined with; give a neutral one")


def _captured(*_: Traced) -> NoReturn:
    raise Untraceable(
        "fn.reduce's combining function uses a value that needs a gradient; apply that outside fn.reduce"
    )


_RULES["reduce"] = (_combined, _captured, _captured)
