"""What a validation found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from dispatcher.core.check.diagnosis.findings import Diagnosis, HeatMap
from dispatcher.support.json_values import jsonable

Status = Literal[
    "passed", "failed", "inconclusive", "error", "crashed", "timeout", "invalid", "unsupported", "absent"
]

FAULTS = ("failed", "inconclusive", "error", "crashed", "timeout", "invalid")


@dataclass(frozen=True, slots=True)
class DeviceRecord:
    """Where something ran. `details` are the backend's own, such as the driver's version."""

    host: str
    target: str
    name: str
    emulated: bool
    arch: str | None
    compiler: str | None
    details: dict[str, Any]

    @property
    def key(self) -> str:
        """What `Report.devices` and `Outcome.device` call it."""
        return f"{self.target} on {self.host}"


@dataclass(frozen=True, slots=True)
class Smallest:
    """What a failing case was shrunk to."""

    config: dict[str, Any]
    """The fields that it sets."""
    sizes: dict[str, Any]
    message: str
    command: str | None


@dataclass(frozen=True, slots=True)
class Outcome:
    """One case on one target.

    `failed` is a wrong output, `inconclusive` one that the check cannot judge, and `invalid` a mistake in the
    case itself. `absent` is a case that is meant for another target, or that a saved file lacks.
    """

    target: str
    status: Status
    message: str = ""
    device: str | None = None
    """A key of `Report.devices`."""
    variant: str | None = None
    time_ms: float | None = None
    """Device time of the launches; None when emulated."""
    max_abs: float | None = None
    max_ratio: float | None = None
    """The largest error over its bound: above 1 fails."""
    coverage: float | None = None
    worst_output: str | None = None
    worst_index: tuple[int, ...] | None = None
    heat_map: HeatMap | None = None
    """The first of the diagnosis."""
    command: str | None = None
    """For a fault, the shell command that reproduces it."""
    unbounded: int | None = None
    """How many elements have no finite bound, and were not compared."""
    smallest: Smallest | None = None
    diagnosis: Diagnosis | None = None
    """Of a `failed` one. Its text is in `message` too, from the second line on."""

    @property
    def verdict(self) -> str:
        """The message without the diagnosis."""
        return self.message.partition("\n")[0] if self.diagnosis else self.message


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two targets' outputs for one case. They may differ by the sum of their bounds."""

    first: str
    second: str
    passed: bool
    identical: bool
    elements: int
    max_abs: float
    max_ratio: float
    worst_output: str | None
    worst_index: tuple[int, ...] | None


@dataclass(frozen=True, slots=True)
class CaseReport:
    """One case on every target."""

    number: int
    """Its place in the suite, from 0."""
    name: str
    config: dict[str, Any]
    sizes: dict[str, Any]
    seed: int
    digest: str | None
    """SHA-256 of the inputs; None if they could not be made."""
    outcomes: tuple[Outcome, ...]
    comparisons: tuple[Comparison, ...]
    inputs: dict[str, Any] = field(default_factory=dict)
    """Its own, in place of `sizes`: the numbers, and each tensor's dtype, shape and checksum."""

    @property
    def faults(self) -> list[Outcome]:
        """The outcomes that fail the run."""
        return [outcome for outcome in self.outcomes if outcome.status in FAULTS]

    @property
    def disagreements(self) -> list[Comparison]:
        """The comparisons that fail the run."""
        return [comparison for comparison in self.comparisons if not comparison.passed]


@dataclass
class Report:
    """Cases by targets. It holds no tensors."""

    suite: str
    targets: list[str]
    total: int
    """The cases that were to run. An interrupted run has fewer in `cases`."""
    cases: list[CaseReport] = field(default_factory=list)
    devices: dict[str, DeviceRecord] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float | None = None
    gaps: list[str] = field(default_factory=list)
    """What the run should have shown and does not, such as a target on which nothing ran. Each fails it."""

    @property
    def counts(self) -> dict[str, int]:
        """How many outcomes have each status."""
        return dict(Counter(outcome.status for case in self.cases for outcome in case.outcomes))

    @property
    def passed(self) -> bool:
        """Whether every case ran, every target was checked, and nothing failed."""
        clean = not self.gaps and not any(case.faults or case.disagreements for case in self.cases)
        return clean and len(self.cases) == self.total and "passed" in self.counts

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Report of {self.suite!r}: {self.summary}>"

    @property
    def summary(self) -> str:
        """The verdict in one line."""
        counts = self.counts
        parts = [f"{counts[status]} {status}" for status in get_args(Status) if status in counts]
        # A pass has a message only to say this.
        if any(it.message for case in self.cases for it in case.outcomes if it.status == "passed"):
            parts[0] += " (the bound is an estimate)"
        pairs = [comparison.passed for case in self.cases for comparison in case.comparisons]
        if pairs:
            parts.append(f"{sum(pairs)} of {len(pairs)} pairs of targets agree")
        if len(self.cases) < self.total:
            parts.append(f"interrupted after {len(self.cases)} of {self.total} cases")
        if not {"passed", "failed"} & set(counts):
            parts.append("nothing was checked")
        return "; ".join([", ".join(parts), *self.gaps])

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, as `--json` prints them."""
        return {"passed": self.passed, "summary": self.summary, "counts": self.counts, **jsonable(self)}


def idle_targets(report: Report) -> list[str]:
    """A gap for each target that skipped every case."""
    outcomes = (outcome for case in report.cases for outcome in case.outcomes)
    tried = {outcome.target for outcome in outcomes if outcome.status not in ("unsupported", "absent")}
    return [f"nothing ran on {target}" for target in report.targets if target not in tried]


def unserved(report: Report, targets: Iterable[str]) -> list[str]:
    """A gap for each of `targets` that had to serve every case, and did not."""
    outcomes = (outcome for case in report.cases for outcome in case.outcomes)
    counts = Counter(outcome.target for outcome in outcomes if outcome.status == "unsupported")
    return [f"all are required, and {counts[name]} unsupported on {name}" for name in targets if counts[name]]
