"""Progress on standard error."""

from __future__ import annotations

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from dispatcher.cli.common import console, say
from dispatcher.validation import Report

_LOG_LINES = 10


def progress_bar(auto_refresh: bool = True) -> Progress:
    """For a terminal, while it is entered."""
    errors, label = console(stderr=True), TextColumn("{task.description}", markup=False)
    return Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label),
        console=errors,
        transient=True,
        auto_refresh=auto_refresh,
        redirect_stdout=False,
        disable=not errors.is_terminal,
    )


class CaseProgress:
    """A terminal gets `bar`. A log gets ten lines."""

    def __init__(self) -> None:
        self.bar, self.finished = progress_bar(), 0
        self._task = self.bar.add_task("validating", total=None)

    def advance(self, report: Report) -> None:
        before, self.finished = self.finished, len(report.cases)
        self.bar.update(self._task, completed=self.finished, total=report.total)
        lines_before, lines_now = (count * _LOG_LINES // report.total for count in (before, self.finished))
        if self.bar.disable and lines_now > lines_before:
            say(f"{self.finished} of {report.total} cases", stderr=True)
