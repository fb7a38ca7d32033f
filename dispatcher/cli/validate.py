"""`dispatcher validate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import Html, Json, Junit, Targets, print_json, say
from dispatcher.errors import InputError
from dispatcher.support.text import printable


def command(
    suite: Annotated[
        str | None,
        typer.Argument(metavar="SUITE", help="A suite, a config, or a .py with @kernels. Default: quick."),
    ] = None,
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
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Force it in every case.")] = None,
    random: Annotated[
        int | None, typer.Option(metavar="N", help="Draw N cases: of every op, or like those of SUITE.")
    ] = None,
    shrink: Annotated[bool, typer.Option("--shrink", help="Find the smallest case of each fault.")] = False,
    require_all: Annotated[
        bool, typer.Option("--require-all", help="Fail if a case is unsupported.")
    ] = False,
    check: Annotated[
        str | None, typer.Option(metavar="MODE", help="auto (the default), full or sample.")
    ] = None,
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
        for_a_run: dict[str, object] = {"target": target or None, "save": save, "html": html, "junit": junit}
        for_a_run |= {"ray": ray, "seed": None if random else seed, "variant": variant, "check": check}
        for_a_run |= {"timeout": timeout, "workers": workers}
        for_a_run |= {"shrink": shrink or None, "require-all": require_all or None}
        if idle := [f"--{name}" for name, value in for_a_run.items() if value is not None]:
            raise InputError(f"--list runs nothing, so it has no use for {', '.join(idle)}")
        _list(suite, random, seed, case or [], as_json)
        return

    from dispatcher.cli.progress import CaseProgress
    from dispatcher.cli.reports import report_on
    from dispatcher.validation import Report, validate

    progress = CaseProgress()

    def work() -> Report:
        with progress.bar:
            return validate(
                suite,
                target,
                cases=case or (),
                seed=seed,
                variant=variant,
                random=random,
                shrink=shrink,
                require_all=require_all,
                check="auto" if check is None else check,
                timeout=timeout,
                workers=workers,
                ray=ray,
                save=save,
                html=html,
                junit=junit,
                progress=progress.advance,
            )

    try:
        report_on(work, as_json)
    except KeyboardInterrupt:
        if progress.finished and (files := [str(path) for path in (save, html, junit) if path]):
            say(f"The cases that had finished are in {', '.join(files)}.", stderr=True)
        raise


def _list(suite: str | None, random: int | None, seed: int | None, select: list[str], as_json: bool) -> None:
    from dispatcher.validation.runner import load_suite

    names = load_suite(suite, random, seed, select, None).names
    if as_json:
        print_json({"cases": names})
    else:
        say("\n".join(map(printable, names)))
