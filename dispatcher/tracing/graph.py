"""The expression graph of a traced function."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar

Kind: TypeAlias = Literal["float", "int", "bool", "tensor"]
T = TypeVar("T")

MAX_OPERATIONS = 1024
"""Operations that one trace may perform, repeated and unused ones included."""
MAX_REDUCTIONS = 16


class Untraceable(Exception):
    """What cannot be traced, and what to write instead. `trace` adds the user's line."""


@dataclass(frozen=True)
class Node:
    """One value. Apart from arithmetic, `op` is one of:

    - `input`, with the parameter's name in `data`, and `constant`, with the number's `repr`;
    - `load`, whose `args` are an input of the kind `tensor` and its indices; `outside`, with such an input,
      one index, and that axis in `data`;
    - `size`, the length of the row;
    - `reduce`, whose `args` are the value, the identity, and the combining function's result. That function's
      two parameters are `partial` nodes. `sum`, `max_of` and `min_of` are its common cases.
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    data: Any = None
    place: str = field(default="", compare=False)
    """The user's line, where an error can arise after the trace."""

    @property
    def number(self) -> float:
        """A constant's value."""
        return float(self.data) if self.kind == "float" else int(self.data)


REDUCTIONS = frozenset({"reduce", "sum", "max_of", "min_of"})


class Graph:
    """Nodes in an order in which they can be computed. Equal nodes are kept once."""

    def __init__(self, has_row: bool = False, limited: bool = True) -> None:
        """The limits are for what users write, and not for its derivatives."""
        self.nodes: list[Node] = []
        self.combining = False
        """Whether a combining function is being traced."""
        self.has_row = has_row
        self._indices: dict[Node, int] = {}
        self._operations = 0
        self._limited = limited

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.nodes == other.nodes

    def add(self, node: Node) -> int:
        self._operations += node.op != "constant"
        if self._limited and self._operations > MAX_OPERATIONS:
            raise Untraceable(f"the function has more than {MAX_OPERATIONS} operations, which is the limit")
        if node not in self._indices:
            counted = self._limited and node.op in REDUCTIONS
            if counted and sum(n.op in REDUCTIONS for n in self.nodes) == MAX_REDUCTIONS:
                raise Untraceable(
                    f"the function has more than {MAX_REDUCTIONS} reductions, which is the limit"
                )
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]

    def copy(self, source: Graph, roots: Sequence[int], given: Mapping[int, int] | None = None) -> list[int]:
        """Adds what `roots` need of `source`, with `given` nodes in place of some. Gives the new roots."""
        found = dict(given or {})
        custom = [i for i in source.needed(roots, found) if source.nodes[i].op == "reduce"]
        for index in source.needed([*roots, *(p for i in custom for p in source.partials(i))], found):
            node = source.nodes[index]
            data = {"partial": len(self.nodes), "reduce": found.get(node.data)}.get(node.op, node.data)
            found[index] = self.add(replace(node, args=tuple(found[arg] for arg in node.args), data=data))
        return [found[root] for root in roots]

    def needed(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """What must be computed for `roots`, in order, given the `known` nodes."""
        found: set[int] = set()
        pending = list(roots)
        while pending:
            index = pending.pop()
            if index not in found and index not in known:
                found.add(index)
                pending += self.nodes[index].args
        return sorted(found)

    def varying(self, inputs: Iterable[int]) -> set[int]:
        """The nodes that vary along the row if these parameters do."""
        found = set(inputs)
        for index, node in enumerate(self.nodes):
            if node.op not in REDUCTIONS and node.op != "size" and found.intersection(node.args):
                found.add(index)
        return found

    def combining_nodes(self, roots: Iterable[int], known: Container[int] = ()) -> set[int]:
        """Those of the needed nodes that have a value only within a combining function."""
        found: set[int] = set()
        for index in self.needed(roots, known):
            node = self.nodes[index]
            if node.op == "partial" or (node.op not in REDUCTIONS and found.intersection(node.args)):
                found.add(index)
        return found

    def compute(
        self, roots: Sequence[int], known: Mapping[int, T], rule: Callable[[int, Mapping[int, T]], T]
    ) -> list[T]:
        """The values of `roots`. `rule` gives a node's from those before it, and runs combining functions."""
        found, inner = dict(known), self.combining_nodes(roots, known)
        kept = {*roots, *inner, *(arg for index in inner for arg in self.nodes[index].args)}
        order = [index for index in self.needed(roots, known) if index not in inner]
        last_use = {arg: index for index in order for arg in self.nodes[index].args}
        for index in order:
            found[index] = rule(index, found)
            for arg in set(self.nodes[index].args) - kept:
                if last_use[arg] == index:
                    del found[arg]
        return [found[root] for root in roots]

    def partials(self, reduction: int) -> tuple[int, int]:
        """The two parameters of a `reduce` node's combining function. They are made one after the other."""
        first: int = self.nodes[reduction].data
        return first, first + 1
