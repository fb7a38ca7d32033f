"""The phrases that the terminal, the page and the JUnit file share."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from dispatcher.validation.report import CaseReport, Comparison, DeviceRecord, Smallest


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.{2 if value < 100 else 0}f}" if 0.01 <= value < 1e6 else f"{value:.2g}"


def element(output: str | None, index: tuple[int, ...] | None) -> str:
    return f"{output}[{', '.join(map(str, index or ()))}]"


def disagreement(pair: Comparison) -> str:
    return (
        f"{pair.first} and {pair.second} differ by {figure(pair.max_ratio)} times their bounds "
        f"at {element(pair.worst_output, pair.worst_index)}"
    )


def agreement(case: CaseReport) -> str:
    """All of a case's comparisons in a few words."""
    if not case.comparisons:
        return ""
    if all(pair.identical for pair in case.comparisons):
        return "identical"
    worst = max(pair.max_ratio for pair in case.comparisons)
    return f"{'DIFFER' if case.disagreements else 'agree'} {figure(worst)}"


def settings(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} = {json.dumps(value, default=str)}" for name, value in values.items() if value is not None
    )


def smallest(found: Smallest) -> str:
    """Without its command."""
    return f"The smallest that still fails: {settings(found.config | found.sizes)}\n{found.message}"


def calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"


def left_out(causes: Mapping[str, int]) -> list[str]:
    return [f"The capture left out {calls(count)} of {cause}" for cause, count in causes.items()]


def device_line(device: DeviceRecord) -> str:
    details = [f"{name} {value}" for name, value in device.details.items()]
    return ", ".join(part for part in (device.name, device.compiler, *details) if part)
