"""The least work that a reduction needs, and what it costs the host. The rates are measured."""

from __future__ import annotations

from collections.abc import Collection

from dispatcher.plugin import Work
from dispatcher.tracing.row import RowFunction

_COMBINING_COST = 8
_EMPTY_ROW_COST = 2
"""In elements, where such a row has a result."""
_LONG_ROW = 2**16
"""A longer one leaves the processor's cache, and the kernels compute it again in each pass."""


def count_work(function: RowFunction, operands: Collection[str], rows: int, length: int, nbytes: int) -> Work:
    """`operands` are the parameters that vary along the row."""
    graph, varying = function.graph, function.varying(operands)
    nodes = [graph.nodes[index] for index in graph.needed([function.root])]
    operations = sum(node.op != "size" and not varying.isdisjoint(node.args) for node in nodes)
    combining = sum(len(graph.needed(node.args[2:])) for node in nodes if node.op == "reduce")
    elements = rows * length
    visited = elements if length or function.root in varying else _EMPTY_ROW_COST * rows
    weighted = visited * (2 if length > _LONG_ROW else 1)
    # The reference takes whole rows: two float64 for each value that is held, and the temporaries of a step.
    per_element = 104 + 16 * _most_held(function, varying)
    return Work(
        flops=elements * operations,
        bytes=nbytes,
        reference_seconds=weighted * (1 + operations + _COMBINING_COST * combining) * 3.2e-8,
        emulator_seconds=weighted * (1 + operations + combining) * 1.4e-8,
        working_bytes=per_element * length if rows else 0,
    )


def _most_held(function: RowFunction, varying: Collection[int]) -> int:
    """How many whole rows are alive at once, where each is dropped after its last use."""
    held, most = {function.root}, 1
    for index in reversed(function.graph.needed([function.root])):
        held.update(arg for arg in function.graph.nodes[index].args if arg in varying)
        most = max(most, len(held))
        if index >= len(function.parameters):
            held.discard(index)
    return most
