"""Differentiates a graph in reverse mode. The derivatives are further nodes, so they get C++ and a bound too.

Where a function has a corner, the choice is PyTorch's: `abs` has the slope 0 at 0, and equal maxima share.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from dispatcher.tracing import fn
from dispatcher.tracing.graph import Graph
from dispatcher.tracing.intervals import FLOAT_MAX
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
    graph: Graph, root: int, seed: Traced, inputs: Sequence[int], varying: Collection[int] = ()
) -> list[Traced]:
    """The gradient of each of `inputs`, where `seed` is that of `root`. It adds nodes to the graph.

    `varying` are the nodes that vary along the row. Another node's gradient is summed over the row.
    """
    order, moved = graph.needed([root]), set(inputs)
    for index in order:
        if graph.nodes[index].kind == "float" and moved.intersection(graph.nodes[index].args):
            moved.add(index)
    flows = {root: _Flow(seed)} if root in moved else {}
    for index in reversed(order):
        if index in flows and graph.nodes[index].args:
            for arg, flow in _flows_into(graph, index, flows[index], moved, varying):
                flows[arg] = flows[arg].plus(flow) if arg in flows else flow
    return [flows[index].settled() if index in flows else constant(graph, 0.0) for index in inputs]


def _flows_into(
    graph: Graph, index: int, flow: _Flow, moved: Collection[int], varying: Collection[int]
) -> Iterator[tuple[int, _Flow]]:
    y = Traced(graph, graph.nodes[index])
    args = [Traced(graph, graph.nodes[arg]) for arg in y.node.args]
    for position, arg in enumerate(args):
        if arg.index not in moved:
            continue
        value, taken = _RULES[y.node.op][position](flow.value, y, *args), _taken(y, args, position)
        if flow.taken is not None:
            taken = flow.taken if taken is None else flow.taken & taken
        if index in varying and arg.index not in varying:
            yield arg.index, _Flow(fn.sum(_Flow(value, taken).settled()))
        else:
            yield arg.index, _Flow(value, taken)
