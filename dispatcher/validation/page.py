"""The HTML page: one file that needs no network and no script."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from dispatcher.support.text import printable
from dispatcher.validation import words
from dispatcher.validation.report import FAULTS, Report


def render_page(report: Report) -> Iterator[str]:
    pieces: Iterator[str] = _template().generate(report=report, faults=FAULTS, words=words, runs=_runs)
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
    return environment.get_template("page.html")


def _runs(row: str) -> Iterator[tuple[str, int, int]]:
    """The level, start and length of each stretch of equal, checked cells in a heat map's row."""
    return ((run[1], run.start(), len(run[0])) for run in re.finditer(r"(\d)\1*", row))
