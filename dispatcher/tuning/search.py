"""Ranks the candidates of a sweep. `dispatcher.bench.row` says how an op offers them."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from dispatcher.bench.results import BenchReport, RowResult

MARGIN = 0.02
"""Smaller gains change from run to run, and the table would never settle."""


@dataclass(frozen=True)
class Standing:
    """One candidate over all rows of a sweep."""

    name: str
    microseconds: float | None
    """The geometric mean, where it ran every row correctly."""
    rates: list[float | None]
    ratio: float | None
    """The geometric mean of the fastest peer's time over its own."""
    registers: int | None
    spill_bytes: int | None
    objection: str | None
    """Why it cannot go into the table."""


def rankings(report: BenchReport) -> dict[str, list[Standing]]:
    """For each key, the fastest first."""
    ranked = {}
    for key, rows in report.groups.items():
        standings = [_standing(rows, index) for index, each in enumerate(rows[0].timings) if each.ours]
        ranked[key] = sorted(standings, key=lambda standing: standing.microseconds or math.inf)
    return ranked


def winners(report: BenchReport) -> dict[str, str | None]:
    """For each key the fastest fit candidate, or the current one if it is within `MARGIN` of that."""
    return {
        key: _winner(standings, current=report.groups[key][0].timings[0].name)
        for key, standings in rankings(report).items()
    }


def _winner(standings: list[Standing], current: str) -> str | None:
    times = {each.name: each.microseconds for each in standings if each.microseconds and not each.objection}
    if not times:
        return None
    fastest = next(iter(times))
    return current if times.get(current, math.inf) <= times[fastest] * (1 + MARGIN) else fastest


def _standing(rows: list[RowResult], index: int) -> Standing:
    timings = [row.timings[index] for row in rows]
    times = [timing.microseconds for timing in timings if timing.microseconds]
    mean = statistics.geometric_mean(times) if len(times) == len(rows) else None
    rivals = [
        [t.microseconds for t in row.timings if t.rival and not t.ours and t.microseconds] for row in rows
    ]
    ratio = statistics.geometric_mean(map(min, rivals)) / mean if mean and all(rivals) else None
    registers = max((t.registers for t in timings if t.registers is not None), default=None)
    spills = max((t.spill_bytes for t in timings if t.spill_bytes is not None), default=None)
    objections = [timing.problem for timing in timings if timing.problem]
    objections += ["spills registers"] if spills else []
    objections += [warning for timing in timings for warning in timing.warnings]
    rates = [row.rate(timing) for row, timing in zip(rows, timings, strict=True)]
    return Standing(timings[0].name, mean, rates, ratio, registers, spills, next(iter(objections), None))
