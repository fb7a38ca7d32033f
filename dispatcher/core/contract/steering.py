"""How tuning puts other choices in place of a variant's usual ones.

The choices travel in the `Architecture` that the variant is handed. So they reach every table with no further
argument, and whatever is remembered for an architecture stays apart from the usual.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.op import Call, Variant
from dispatcher.core.contract.plan import Plan
from dispatcher.hardware.architecture import Architecture

Choice: TypeAlias = Mapping[str, Any]
"""Named numbers, flags and words, as JSON holds them."""


@dataclass(frozen=True)
class Offer:
    """What a variant could take at one point of its plan."""

    name: str
    usual: Sequence[Choice]
    """Those that it takes one of, unless it is steered."""
    near: Sequence[Choice] = ()
    """Others that are meant for this very place."""
    far: Sequence[Choice] = ()
    """Others that may not even compile here."""

    @property
    def choices(self) -> list[Choice]:
        return [*self.usual, *self.near, *self.far]

    def values(self, field: str) -> list[Any]:
        """Tuning combines the fields' values freely."""
        return list(dict.fromkeys(choice[field] for choice in self.choices))

    def admitted(self, choice: Choice) -> Choice | None:
        """That choice in the offer's own values, or None if it has another field or value."""
        values = {field: self.values(field) for field in self.usual[0]}
        if choice.keys() != values.keys() or any(choice[field] not in values[field] for field in values):
            return None
        return {field: known[known.index(choice[field])] for field, known in values.items()}


Picker: TypeAlias = Callable[[Offer], Choice | None]


@dataclass(frozen=True, eq=False)
class _SteeredArchitecture(Architecture):
    picker: Picker | None = None

    __eq__, __hash__ = object.__eq__, object.__hash__


def tuned_choice(arch: Architecture, offer: Callable[[], Offer]) -> Choice | None:
    """What tuning has chosen here, or None for the usual. `offer` is only called when there may be one."""
    return arch.picker(offer()) if isinstance(arch, _SteeredArchitecture) and arch.picker else None


class SteeredVariant(Variant[Any, Any]):
    """A variant that takes what `picker` gives."""

    def __init__(self, variant: Variant[Any, Any], picker: Picker) -> None:
        self.op, self.name, self.takes_scalars = variant.op, variant.name, variant.takes_scalars
        self._variant, self._picker = variant, picker
        self._architectures: dict[Architecture, Architecture] = {}

    def refusal(self, call: Call[Any, Any], arch: Architecture) -> str | None:
        return self._variant.refusal(*self._steered(call, arch))

    def rank(self, call: Call[Any, Any], arch: Architecture) -> float:
        return self._variant.rank(*self._steered(call, arch))

    def plan(self, call: Call[Any, Any], arch: Architecture) -> Plan:
        return self._variant.plan(*self._steered(call, arch))

    def kernels(self, call: Call[Any, Any], arch: Architecture) -> Iterable[Kernel]:
        return self._variant.kernels(*self._steered(call, arch))

    def _steered(self, call: Call[Any, Any], arch: Architecture) -> tuple[Call[Any, Any], Architecture]:
        if (steered := self._architectures.get(arch)) is None:
            values = {field.name: getattr(arch, field.name) for field in fields(Architecture)}
            steered = self._architectures[arch] = _SteeredArchitecture(**values, picker=self._picker)
        own = Call(call.config, call.problem, call.arguments, call.outputs, call.scalars)
        own._memo = call._memo.setdefault(self, {})
        return own, steered


def can_launch(kernels: Iterable[Kernel], arch: Architecture) -> bool:
    return all(each.shared_bytes <= arch.shared_per_block and each.threads <= 1024 for each in kernels)


def describe_picks(picks: Mapping[str, Choice]) -> str:
    return "; ".join(
        f"{name}: " + " ".join(f"{field}={value}" for field, value in choice.items())
        for name, choice in picks.items()
    )
