"""A validation's report in the terminal, for `validate` and `compare`."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

from rich.text import Text

from dispatcher.cli.common import conclude, print_json, say, show, table
from dispatcher.support.text import printable
from dispatcher.validation import words
from dispatcher.validation.report import FAULTS, Outcome, Report
from dispatcher.validation.writing import UnwrittenError

_MAX_ROWS = 500
_MAX_MISTAKES = 10


def report_on(work: Callable[[], Report], as_json: bool) -> None:
    """Prints the report that `work` makes, and ends with the status that it stands for."""
    try:
        report, unwritten = work(), []
    except UnwrittenError as error:
        report, unwritten = error.report, [str(error)]
    mistakes = _invalid_cases(report) + unwritten
    if as_json:
        print_json(report.to_json() | ({"error": "\n".join(mistakes)} if mistakes else {}))
    else:
        _show_matrix(report)
        _show_details(report)
    if "invalid" in report.counts:
        faults = any(status in FAULTS and status != "invalid" for status in report.counts)
        conclude(faults or bool(report.gaps) or any(case.disagreements for case in report.cases), mistakes)
    else:
        conclude(not report.passed, mistakes)


def _invalid_cases(report: Report) -> list[str]:
    causes = {
        case.name: outcome.message
        for case in report.cases
        for outcome in case.outcomes
        if outcome.status == "invalid"
    }
    lines = [f"case {name!r}: {cause}" for name, cause in causes.items()]
    if len(lines) > _MAX_MISTAKES:
        lines[_MAX_MISTAKES:] = [f"{len(lines) - _MAX_MISTAKES} more cases are invalid"]
    return lines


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
            if outcome.smallest:
                say(textwrap.indent(words.smallest(outcome.smallest), "  "))
                if outcome.smallest.command:
                    say(f"  {outcome.smallest.command}", "bold")
        for pair in () if case.faults else case.disagreements:
            say("\n" + printable(f"{case.name}: {words.disagreement(pair)}"), "bold red")
    say()
    for note in report.notes:
        say(note, "yellow")
    verdict, style = ("PASSED", "bold green") if report.passed else ("FAILED", "bold red")
    took = "" if report.seconds is None else f", in {report.seconds:.1f} s"
    say(f"{verdict}: {report.summary}{took}", style)
