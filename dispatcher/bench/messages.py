"""What a child process tells its parent, beside each finished `RowResult`."""

from __future__ import annotations

from dataclasses import dataclass, field

from dispatcher.bench.results import BenchMachine, RowResult
from dispatcher.plugin import Architecture, Source


@dataclass
class Survey:
    target: str
    arch: Architecture
    machine: BenchMachine
    rows: list[RowResult]
    """With no times yet."""
    sources: dict[tuple[int, str], list[Source]] = field(default_factory=dict)
    """By row and contender."""
    compiled_peers: list[int] = field(default_factory=list)
    """The rows that have one."""


@dataclass(frozen=True)
class Working:
    """Whose fault it is if the child now dies or falls silent. None is nobody in particular."""

    contender: str | None
    awaiting_device: bool


@dataclass(frozen=True)
class Lost:
    """The child's last word."""

    reason: str
