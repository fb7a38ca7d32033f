"""`dispatcher bench`."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dispatcher.cli.common import SVG, Json, Sizes, Target, conclude, print_json, say, show, table
from dispatcher.cli.timing import TIMINGS, Only, Save, Seconds, Skip, figure, run_request, say_machine
from dispatcher.errors import InputError, UnsupportedError, how_to_install
from dispatcher.support.files import Kind, check_destinations, whole_file

if TYPE_CHECKING:
    from dispatcher.bench.results import BenchReport, RowResult, Timing

_IMAGES = {
    ".png": Kind.starting("a PNG picture", b"\x89PNG"),
    ".svg": SVG,
    ".pdf": Kind.starting("a PDF document", b"%PDF"),
}


def command(
    op: Annotated[
        str | None, typer.Argument(metavar="[OP]", help="One op, or a .py with a @kernel. Default: all ops.")
    ] = None,
    only: Only = None,
    skip: Skip = None,
    seconds: Seconds = 0.1,
    target: Target = None,
    size: Sizes = None,
    save: Save = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the ratios into a .png, .svg or .pdf file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time our kernels beside other libraries' on a GPU, and check every timed output."""
    from dispatcher.bench.request import BenchRequest
    from dispatcher.bench.results import BenchReport
    from dispatcher.cli.arguments import read_values

    sizes = tuple((name, str(value)) for name, value in read_values("--size", size).items())
    request = BenchRequest(op, only, skip, seconds=seconds, target=target, sizes=sizes)
    if plot:
        if plot.suffix.lower() not in _IMAGES:
            raise InputError(f"--plot is {plot}; expected a name that ends in {', '.join(_IMAGES)}")
        if importlib.util.find_spec("matplotlib") is None:
            raise UnsupportedError(f"--plot needs matplotlib: {how_to_install('plot')}")
        check_destinations([(save, TIMINGS), (plot, _IMAGES[plot.suffix.lower()])])
    report, unwritten = run_request(request, save, BenchReport.to_json, None if as_json else _show_group)
    if as_json:
        print_json(report.to_json())
    else:
        _show_summary(report)
    if plot:
        from dispatcher.bench.plot import plot as draw

        try:
            with whole_file(plot, _IMAGES[plot.suffix.lower()]) as file:
                file.write(draw(report, plot.suffix.lower()[1:]))
        except InputError as error:
            unwritten.append(str(error))
    conclude(not report.passed, unwritten)


def _show_group(report: BenchReport, group: str) -> None:
    rows = report.groups[group]
    peers = {t.name: t.name if t.rival else f"{t.name} (for scale)" for row in rows for t in row.timings[1:]}
    unit = "TFLOP/s" if rows[0].flops else "GB/s" if rows[0].bytes else None
    cells = []
    for row in rows:
        ours, by_name = row.timings[0], {timing.name: timing for timing in row.timings}
        rates = [figure(row.rate(ours), ",.0f"), figure(row.share(report.machine), ".0%")] if unit else []
        others = [_time(row, by_name[name]) if name in by_name else "" for name in peers]
        cells.append(
            [row.name, ours.variant or "", _time(row, ours), *rates, *others, figure(row.ratio, ".2f")]
        )
    columns = [group, "variant", "ours", *([unit, "of ceiling"] if unit else []), *peers.values(), "ratio"]
    show(table(columns, cells))
    problems: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for timing in row.timings:
            if timing.problem:
                problems.setdefault((timing.name, timing.problem), []).append(row.name)
    for (name, problem), where in problems.items():
        say(f"{name} ({'every row' if len(where) == len(rows) else '; '.join(where)}): {problem}", "yellow")
    say()


def _time(row: RowResult, timing: Timing) -> str:
    if timing.microseconds is None:
        return "FAILED" if timing.failed else "-"
    return (
        f"{timing.microseconds / 1e6:.2f} s" if row.clock == "compile" else f"{timing.microseconds:,.1f} us"
    )


def _show_summary(report: BenchReport) -> None:
    from dispatcher.bench.results import summary

    cells = [
        [
            group,
            figure(s["geometric_mean"], ".3f"),
            figure(s["lowest"], ".3f"),
            f"{s['compared']} of {s['rows']}",
        ]
        for group, rows in report.groups.items()
        if (s := summary(rows)) and any(len(row.timings) > 1 for row in rows)
    ]
    show(table(["the fastest peer's time over ours", "geometric mean", "lowest", "rows"], cells))
    say_machine(report.machine)
    if report.passed:
        say("Every timed output of ours passed the check.", "green")
    else:
        say("A call of ours failed, or none ran.", "red")
