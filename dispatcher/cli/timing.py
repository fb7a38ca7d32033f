"""What `bench` and `tune` share."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli.common import say
from dispatcher.errors import InputError
from dispatcher.support.files import Kind, check_destinations, is_stream, whole_file

if TYPE_CHECKING:
    from dispatcher.bench.request import BenchRequest
    from dispatcher.bench.results import BenchMachine, BenchReport

Only = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Run only the rows whose op/group/name has a match.")
]
Skip = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Leave out the rows whose op/group/name has a match.")
]
Seconds = Annotated[float, typer.Option(help="Device time for each contender on each row.")]
Save = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Keep the JSON here, brought up to date after each row.")
]

TIMINGS = Kind.starting("the JSON of bench or tune", rb'\s*\{\s*"version":\s*\d+,\s*"machine":')


def run_request(
    request: BenchRequest,
    save: Path | None,
    to_json: Callable[[BenchReport], Any],
    show_group: Callable[[BenchReport, str], None] | None,
) -> tuple[BenchReport, list[str]]:
    """Runs under a progress bar, and shows each group as soon as it is whole.

    With the report comes the reason, if `save` could not be written.
    """
    from dispatcher.bench.runner import run
    from dispatcher.cli.progress import progress_bar
    from dispatcher.support.json_values import jsonable

    check_destinations([(save, TIMINGS)])
    unwritten: list[str] = []
    # It is redrawn only between rows' steps, so that no thread runs beside a timing of the host.
    bar = progress_bar(auto_refresh=False)
    task = bar.add_task("")

    def progress(what: str, done: int, total: int) -> None:
        bar.update(task, description=what, completed=done, total=total, refresh=True)

    def on_row(report: BenchReport) -> None:
        if save and (report.complete or not is_stream(save)):  # A stream gets one document.
            try:
                with whole_file(save, TIMINGS) as file:
                    file.write(json.dumps(jsonable(to_json(report)), indent=2).encode() + b"\n")
                unwritten.clear()
            except InputError as error:
                unwritten[:] = [str(error)]
        group = report.rows[-1].group
        if show_group and group not in report.planned[len(report.rows) :]:
            if not bar.disable:
                bar.stop()
            show_group(report, group)
            bar.start()

    with bar:
        return run(request, progress, on_row), unwritten


def figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def say_machine(machine: BenchMachine) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    say(f"{machine.device} ({machine.arch}); {versions}")
    say(f"Ceilings in this run: {machine.stream_gbps:,.0f} GB/s, {machine.matrix_tflops:,.0f} TFLOP/s")
