"""A validation's progress on standard error."""

from __future__ import annotations

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from dispatcher.cli.common import console, say
from dispatcher.validation import Report

_LOG_LINES = 10


class CaseProgress:
    """A terminal gets `bar`, while that is entered. A log gets ten lines."""

    def __init__(self) -> None:
        errors = console(stderr=True)
        columns = (TextColumn("validating"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self.bar = Progress(
            *columns, console=errors, transient=True, redirect_stdout=False, disable=not errors.is_terminal
        )
        self.finished = 0
        self._task = self.bar.add_task("", total=None)

    def advance(self, report: Report) -> None:
        before, self.finished = self.finished, len(report.cases)
        self.bar.update(self._task, completed=self.finished, total=report.total)
        lines_before, lines_now = (count * _LOG_LINES // report.total for count in (before, self.finished))
        if self.bar.disable and lines_now > lines_before:
            say(f"{self.finished} of {report.total} cases", stderr=True)
