"""The HTML page: one file that needs no network and no script."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dispatcher.core.check.diagnosis.findings import HeatMap
from dispatcher.support.text import printable
from dispatcher.validation import words
from dispatcher.validation.report import FAULTS, Report


def render_page(report: Report) -> Iterator[str]:
    pieces: Iterator[str] = _template().generate(report=report, faults=FAULTS, words=words)
    return pieces


@functools.cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dispatcher.validation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A macro gives a subclass of str, which is markup already.
        finalize=lambda value: printable(value, keep="\n") if type(value) is str else value,
    )
    environment.filters["settings"] = words.settings
    environment.globals |= {"outlines": _outlines, "ticks": _ticks}
    return environment.get_template("page.html")


def _outlines(heat_map: HeatMap) -> list[tuple[str, str]]:
    """For each level, the SVG path of its cells."""
    paths = defaultdict(list)
    for y, row in enumerate(heat_map.cells):
        for run in re.finditer(r"([0-5])\1*", row):
            paths[run[1]].append(f"M{run.start()} {y}H{run.end()}v1H{run.start()}")
    return [(level, "".join(paths[level])) for level in sorted(paths)]


def _ticks(extent: int, length: int, gap: int) -> list[tuple[int, float]]:
    """Indices and their places on an axis of that `length`. They step by a power of two, as tiles do."""
    step = 1 << (max(extent, 0) * gap // length).bit_length()
    return [(index, round((index + 0.5) / extent * length, 1)) for index in range(0, extent, step)]
