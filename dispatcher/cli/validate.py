"""`dispatcher validate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import Html, Json, Junit, Targets, print_json, say
from dispatcher.core.text import printable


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
    from dispatcher.cli.progress import CaseProgress
    from dispatcher.cli.reports import finish
    from dispatcher.validation import validate
    from dispatcher.validation.suite import Suite

    if only_list:
        names = [found.name for found in Suite(suite, seed, case or ())]
        if as_json:
            print_json({"cases": names})
        else:
            say("\n".join(map(printable, names)))
        return
    progress = CaseProgress()
    try:
        with progress.bar:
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
                progress=progress.advance,
            )
    except KeyboardInterrupt:
        if progress.finished and (files := [str(path) for path in (save, html, junit) if path]):
            say(f"The cases that had finished are in {', '.join(files)}.", stderr=True)
        raise
    finish(report, as_json)
