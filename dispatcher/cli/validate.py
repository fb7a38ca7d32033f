"""`dispatcher validate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from dispatcher.cli.common import Json, Targets, console, print_json, say
from dispatcher.cli.reports import Html, Junit, finish
from dispatcher.core.output import printable
from dispatcher.validation import Report, validate
from dispatcher.validation.suite import Suite


def command(
    suite: Annotated[
        str,
        typer.Argument(metavar="SUITE", help="A suite or config file, or a shipped suite: quick, thorough."),
    ] = "quick",
    target: Targets = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this case, or these by a pattern. Repeatable."),
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the outputs, for compare.")] = None,
    html: Html = None,
    junit: Junit = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster's nodes.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Replace the suite's seeds.")] = None,
    check: Annotated[str, typer.Option(metavar="MODE", help="auto, full or sample.")] = "auto",
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For one case on one target. Default: 300.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes for references and emulators. Default: up to 8."),
    ] = None,
    only_list: Annotated[
        bool, typer.Option("--list", help="Print the cases' names, and run nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a suite on every target, against the reference and each other."""
    if only_list:
        names = [found.name for found in Suite(suite, seed, case or ())]
        print_json({"cases": names}) if as_json else say("\n".join(map(printable, names)))
        return
    terminal = console(stderr=True)
    columns = (TextColumn("validating"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    finished = 0
    try:
        with Progress(
            *columns,
            console=terminal,
            transient=True,
            redirect_stdout=False,
            disable=not terminal.is_terminal,
        ) as bar:
            task = bar.add_task("", total=None)

            def advance(report: Report) -> None:
                nonlocal finished
                finished = len(report.cases)
                bar.update(task, completed=finished, total=report.total)
                if (
                    not terminal.is_terminal
                    and finished * 10 // report.total > max(finished - 1, 0) * 10 // report.total
                ):
                    say(
                        f"{finished} of {report.total} cases", stderr=True
                    )  # A log gets ten lines, and no bar.

            report = validate(
                suite,
                target,
                cases=case or (),
                seed=seed,
                check=check,
                timeout=timeout,
                workers=workers,
                ray=ray,
                save=save,
                html=html,
                junit=junit,
                progress=advance,
            )
    except KeyboardInterrupt:
        if finished and (files := [str(path) for path in (save, html, junit) if path]):
            say(f"The cases that had finished are in {', '.join(files)}.", stderr=True)
        raise
    finish(report, as_json)
