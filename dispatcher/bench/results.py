"""What a run found, and the figures derived from it."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from dispatcher.bench.row import Clock
from dispatcher.plugin import Architecture, Source

FORMAT_VERSION = 1


@dataclass
class BenchMachine:
    device: str
    arch: str
    versions: dict[str, str]
    stream_gbps: float
    matrix_tflops: float


@dataclass
class Timing:
    """One contender on one row: its time, or why it has none."""

    name: str
    ours: bool
    rival: bool = True
    microseconds: float | None = None
    spread: float | None = None
    """The range of the middle half of the samples, over their median."""
    problem: str | None = None
    unsupported: bool = False
    """The problem is a refusal, not a failure."""
    variant: str | None = None
    error_over_bound: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.ours and self.problem is not None and not self.unsupported


@dataclass
class RowResult:
    group: str
    name: str
    clock: Clock
    flops: float
    bytes: float
    timings: list[Timing]
    """Ours first."""

    @property
    def ratio(self) -> float | None:
        """The time of the fastest rival over ours."""
        ours, *peers = self.timings
        times = [peer.microseconds for peer in peers if peer.rival and peer.microseconds]
        return min(times) / ours.microseconds if times and ours.microseconds else None

    def rate(self, timing: Timing) -> float | None:
        """TFLOP/s where the row counts operations, else GB/s."""
        if not timing.microseconds or not (self.flops or self.bytes):
            return None
        return (self.flops / 1e6 if self.flops else self.bytes / 1e3) / timing.microseconds

    def share(self, machine: BenchMachine) -> float | None:
        """Our rate over the ceiling."""
        rate = self.rate(self.timings[0])
        return rate and rate / (machine.matrix_tflops if self.flops else machine.stream_gbps)


@dataclass
class Survey:
    """What a worker finds before anything is timed."""

    target: str
    arch: Architecture
    machine: BenchMachine
    rows: list[RowResult]
    sources: dict[tuple[int, str], list[Source]] = field(default_factory=dict)
    """By row and contender."""
    compiled_peers: list[int] = field(default_factory=list)
    """The rows that have one."""


@dataclass
class BenchReport:
    machine: BenchMachine
    planned: list[str]
    """The group of every row, those still to come included."""
    rows: list[RowResult] = field(default_factory=list)

    @property
    def groups(self) -> dict[str, list[RowResult]]:
        groups: dict[str, list[RowResult]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row)
        return groups

    @property
    def complete(self) -> bool:
        return len(self.rows) >= len(self.planned)

    @property
    def passed(self) -> bool:
        """Every row ran, something of ours was timed, and nothing of ours failed."""
        ours = [timing for row in self.rows for timing in row.timings if timing.ours]
        timed = any(timing.microseconds for timing in ours)
        return self.complete and timed and not any(timing.failed for timing in ours)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "machine": asdict(self.machine),
            "passed": self.passed,
            "complete": self.complete,
            "groups": {group: summary(rows) for group, rows in self.groups.items()},
            "rows": [
                asdict(row)
                | {"rate": row.rate(row.timings[0]), "share": row.share(self.machine), "ratio": row.ratio}
                for row in self.rows
            ],
        }


def summary(rows: list[RowResult]) -> dict[str, Any]:
    """The geometric mean and the lowest of the ratios, and how many of the rows have one."""
    ratios = [row.ratio for row in rows if row.ratio]
    return {
        "geometric_mean": statistics.geometric_mean(ratios) if ratios else None,
        "lowest": min(ratios, default=None),
        "compared": len(ratios),
        "rows": len(rows),
    }


def reason(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:3])}"[:400]
