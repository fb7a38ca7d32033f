"""What crosses between the search for one call's winner and its worker. It needs no PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dispatcher.core.config.tuning_file import Scope
from dispatcher.core.contract.steering import Choice, describe_picks
from dispatcher.plugin import Architecture, Offer

if TYPE_CHECKING:
    from dispatcher.bench.gpu import Gpu


@dataclass(frozen=True)
class TuneJob:
    case: bytes
    """A pickled `Case`."""
    target: str | None
    seconds: float
    """Of a contender's turn in a race."""
    packs: bool

    def gpu(self) -> Gpu:
        from dispatcher.bench.gpu import Gpu

        return Gpu(self.target)

    def __call__(self, method: str, *arguments: Any) -> Any:
        """A method of `Trials`, in the worker."""
        from dispatcher.bench.trials import trials_of

        return getattr(trials_of(self), method)(*arguments)


@dataclass(frozen=True)
class Subject:
    """The call that is being tuned."""

    scope: Scope
    target: str
    arch: Architecture
    compiler: str
    variants: list[str]
    """Those to try, the usual one first."""


@dataclass(frozen=True)
class Candidate:
    variant: str
    picks: Mapping[str, Choice] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.variant}, {describe_picks(self.picks) or 'as shipped'}"


@dataclass(frozen=True)
class Planned:
    launches: str
    """Equal for candidates that run the same."""
    offers: list[Offer]
