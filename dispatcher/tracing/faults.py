"""Where a function's result rests on an index outside a tensor.

A read that cannot change the result is no fault: in the branch that `where` leaves out, beside a false in
`&`, or beside a true in `|`.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from functools import reduce
from typing import Any

from dispatcher.tracing.graph import Graph, Node, Untraceable
from dispatcher.tracing.values import Traced, select


def fault_of(graph: Graph, root: int, inexact: Collection[int]) -> Traced | None:
    """Adds that condition to the graph, or gives None. It does not depend on the parameters `inexact`."""
    unknown = graph.varying(inexact)
    faults: dict[int, Any] = {}
    for index in graph.needed([root]):
        node = graph.nodes[index]
        values, own = [Traced(graph, graph.nodes[arg]) for arg in node.args], [*map(faults.get, node.args)]
        if node.op == "load":
            if index in unknown:
                raise Untraceable("an index depends on the score; compute it from the indices and tensors")
            tensor, *indices = node.args
            own += [
                Traced(graph, Node("outside", "bool", (tensor, at), axis)) for axis, at in enumerate(indices)
            ]
        elif all(each is None for each in own):
            continue
        elif node.op == "where" and node.args[0] not in unknown:
            own[1:] = [select(values[0], *(False if each is None else each for each in own[1:]))]
        elif node.op in ("and", "or") and node.kind == "bool" and index not in unknown:
            # Each side's fault counts unless the other side is sound, and decides.
            open_to = [value if node.op == "and" else ~value for value in values]
            others = [_any([*pair]) for pair in zip(open_to, own, strict=True)][::-1]
            own = [None if each is None else each & other for each, other in zip(own, others, strict=True)]
        faults[index] = _any(own)
    return faults.get(root)


def _any(conditions: list[Any]) -> Any:
    present = [each for each in conditions if each is not None]
    return reduce(operator.or_, present) if present else None
