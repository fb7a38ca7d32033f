"""A validation's report in the terminal, for `validate` and `compare`."""

from __future__ import annotations

import textwrap

import typer
from rich.text import Text

from dispatcher.cli.common import FAILED, print_json, say, show, table
from dispatcher.core.text import printable
from dispatcher.validation import words
from dispatcher.validation.report import FAULTS, Outcome, Report

_MAX_ROWS = 500


def finish(report: Report, as_json: bool) -> None:
    """Prints the report, and ends with the status that it stands for."""
    if as_json:
        print_json(report.to_json())
    else:
        _show_matrix(report)
        _show_details(report)
    if not report.passed:
        raise typer.Exit(FAILED)


def _show_matrix(report: Report) -> None:
    cases = report.cases
    if len(cases) > _MAX_ROWS:
        cases = [case for case in cases if case.faults or case.disagreements][:_MAX_ROWS]
        say(
            f"Of {len(report.cases)} cases the table has those with a fault; --json and --html have all.",
            "dim",
        )
    several = len(report.targets) > 1
    rows = []
    for case in cases:
        between = [Text(words.agreement(case), "red" if case.disagreements else "")] if several else []
        rows.append([printable(case.name), *map(_cell, case.outcomes), *between])
    if cases:
        show(table(["case", *report.targets, *(["between"] if several else [])], rows))
        say("Each figure is the largest error over its bound: above 1 fails.\n", "dim")


def _cell(outcome: Outcome) -> Text:
    style = "green" if outcome.status == "passed" else "bold red" if outcome.status in FAULTS else "yellow"
    time = "" if outcome.time_ms is None else f", {outcome.time_ms:.3g} ms"
    unbounded = f", {outcome.unbounded} with no bound" if outcome.unbounded else ""
    figures = f" {words.figure(outcome.max_ratio)}{time}{unbounded}"
    return Text.assemble((outcome.status, style), figures.rstrip())


def _show_details(report: Report) -> None:
    for key, device in report.devices.items():
        say(printable(f"{key}: {words.device_line(device)}"), "dim")
    unsupported: dict[tuple[str, str], list[str]] = {}
    for case in report.cases:
        for outcome in case.outcomes:
            if outcome.status == "unsupported":
                unsupported.setdefault((outcome.target, outcome.message), []).append(case.name)
    for (target, reason), names in unsupported.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        say("\n" + printable(f"unsupported: {names[0]}{more} on {target}"), "yellow")
        say(textwrap.indent(reason, "  "))
    for case in report.cases:
        for outcome in case.faults:
            say("\n" + printable(f"{outcome.status}: {case.name} on {outcome.target}"), "bold red")
            say(textwrap.indent(outcome.message, "  "))
            if outcome.command:
                say(f"  {outcome.command}", "bold")
        for pair in () if case.faults else case.disagreements:
            say("\n" + printable(f"{case.name}: {words.disagreement(pair)}"), "bold red")
    say()
    for note in report.notes:
        say(note, "yellow")
    verdict, style = ("PASSED", "bold green") if report.passed else ("FAILED", "bold red")
    took = "" if report.seconds is None else f", in {report.seconds:.1f} s"
    say(f"{verdict}: {report.summary}{took}", style)
