"""The format of every op's tuning table: text with named columns, the key before `|` and the choice after it.

    arch    hdim    | rows  keys
    rdna3   128     | 128   32      # A comment.
    *       64,128  | 128   64

A key's cell lists the values that it stands for, and `*` is any. The column `arch` takes an architecture's
name (`sm_90`), generation (`rdna3`), vendor, matrix unit, wave size (`wave64`), a unit's KiB of shared
memory (`shared100`) or one of its features.
The first row that matches decides. Further rows with the very same key are its alternatives, in their order.

A user's `dispatcher tune` may put one choice in place of an entry's. It draws on every row of the table,
and of any other table of the same name, which holds further candidates.
"""

from __future__ import annotations

from dataclasses import asdict, fields
from functools import cache, cached_property
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import TypeAdapter

from dispatcher.plugin import Architecture, Offer, tuned_choice

ChoiceT = TypeVar("ChoiceT")
_NAMESAKES: dict[tuple[str, type], list[Table[Any]]] = {}


class Table(Generic[ChoiceT]):
    """`choice_type` is a dataclass. A field that has no column keeps its default."""

    def __init__(self, name: str, choice_type: type[ChoiceT], text: str) -> None:
        self.name, self._choice_type = name, choice_type
        lines = (line.partition("#")[0].partition("|") for line in text.splitlines())
        (self._key_columns, self._columns), *self._rows = (
            (tuple(key.split()), choice.split()) for key, _, choice in lines if key.strip()
        )
        self._lookup = cache(self._tuned)
        self._namesakes = _NAMESAKES.setdefault((name, choice_type), [])
        self._namesakes.append(self)

    def choices(self, arch: Architecture, **key: int | str) -> tuple[ChoiceT, ...]:
        """The choice for that key and then its alternatives; none if no row matches."""
        return self._lookup(arch, **key)

    def choice(self, arch: Architecture, **key: int | str) -> ChoiceT:
        return self.choices(arch, **key)[0]

    @cached_property
    def entries(self) -> dict[tuple[str, ...], list[ChoiceT]]:
        """By the cells of their key."""
        read = TypeAdapter(self._choice_type).validate_python
        if unknown := set(self._columns) - set(get_type_hints(self._choice_type)):
            raise ValueError(f"the table {self.name} has the unknown column {min(unknown)!r}")
        entries: dict[tuple[str, ...], list[ChoiceT]] = {}
        for key, cells in self._rows:
            entries.setdefault(key, []).append(read(dict(zip(self._columns, cells, strict=True))))
        return entries

    @cached_property
    def _fields(self) -> dict[ChoiceT, dict[str, Any]]:
        return {choice: asdict(choice) for choices in self.entries.values() for choice in choices}  # type: ignore[call-overload]

    def _tuned(self, arch: Architecture, **key: int | str) -> tuple[ChoiceT, ...]:
        usual = self._find(arch, **key)

        def offer() -> Offer:
            others = [table for table in self._namesakes if table is not self]
            return Offer(
                " ".join([self.name, *(f"{name}={key[name]}" for name in sorted(key))]),
                [self._fields[choice] for choice in usual],
                [table._fields[choice] for table in others for choice in table._find(arch, **key)],
                [choice for table in self._namesakes for choice in table._fields.values()],
            )

        picked = usual and tuned_choice(arch, offer)
        return (self._choice_type(**picked),) if picked else usual

    def _find(self, arch: Architecture, **key: int | str) -> tuple[ChoiceT, ...]:
        names = {arch.name, f"{arch.family}{arch.generation}", arch.vendor, arch.matrix, *arch.features}
        names |= {f"wave{arch.wave_size}", f"shared{arch.shared_per_unit // 1024}"}
        known = {"arch": names} | {name: {str(key[name])} for name in key}
        for cells, choices in self.entries.items():
            pairs = zip(self._key_columns, cells, strict=True)
            if all(cell == "*" or not known[name].isdisjoint(cell.split(",")) for name, cell in pairs):
                return tuple(choices)
        return ()


def describe(choice: Any) -> str:
    """A choice by its columns, without those that have their default."""
    values = ((field, getattr(choice, field.name)) for field in fields(choice))
    return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)
