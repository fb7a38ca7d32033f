"""`dispatcher tune`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli.common import Json, Sizes, Target, conclude, print_json, say, show, table
from dispatcher.cli.timing import Only, Save, Seconds, Skip, figure, run_request, say_machine
from dispatcher.errors import InputError

if TYPE_CHECKING:
    from dispatcher.bench.results import BenchReport

_BUDGET = 180.0


def command(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG",
            help="A config, a .py with a @kernel, or a suite. An op's name sweeps its table.",
        ),
    ],
    size: Sizes = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help=f"For the whole command. Default: {_BUDGET:g}.")
    ] = None,
    no_pack: Annotated[
        bool, typer.Option("--no-pack", help="Tune for raw weights, not packed ones.")
    ] = False,
    only: Only = None,
    skip: Skip = None,
    seconds: Seconds = 0.03,
    target: Target = None,
    save: Save = None,
    as_json: Json = False,
) -> None:
    """Find the fastest tiles for your calls on this GPU, and store them for later processes."""
    from dispatcher.bench.request import BenchRequest

    is_table = subject in BenchRequest().ops()
    for_table, for_calls = {"only": only, "skip": skip, "save": save}, {"size": size, "budget": budget}
    idle = (for_calls | {"no-pack": no_pack or None} if is_table else for_table).items()
    if names := [f"--{name}" for name, value in idle if value not in (None, [])]:
        kind = f"a config, and {subject} is an op" if is_table else "the sweep of an op's table"
        raise InputError(f"{names[0]} is for {kind}")
    if is_table:
        _sweep(subject, only, skip, seconds, target, save, as_json)
    else:
        from dispatcher.cli.tuning import cases_of, tune_and_store

        tune_and_store(
            cases_of(subject, size),
            target,
            _BUDGET if budget is None else budget,
            seconds,
            not no_pack,
            as_json,
        )


def _sweep(
    op: str,
    only: str | None,
    skip: str | None,
    seconds: float,
    target: str | None,
    save: Path | None,
    as_json: bool,
) -> None:
    from dispatcher.bench.request import BenchRequest
    from dispatcher.tuning.search import winners

    request = BenchRequest(op, only, skip, tune=True, seconds=seconds, target=target)
    report, unwritten = run_request(request, save, _to_json, None if as_json else _show_ranking)
    best = winners(report)
    if as_json:
        print_json(_to_json(report))
    else:
        say_machine(report.machine)
        say(f"The table for {report.machine.arch}:")
        for key, name in best.items():
            say(f"    {key} | {name}" if name else f"    # {key}: no candidate is fit")
    conclude(not report.passed or not all(best.values()), unwritten)


def _to_json(report: BenchReport) -> dict[str, Any]:
    from dispatcher.tuning.search import rankings, winners

    return report.to_json() | {"groups": rankings(report), "table": winners(report)}


def _show_ranking(report: BenchReport, key: str) -> None:
    from dispatcher.tuning.search import rankings

    rows = report.groups[key]
    standings = rankings(report)[key]
    cells = [
        [
            each.name,
            figure(each.microseconds, ",.1f"),
            " ".join(figure(rate, ".0f") for rate in each.rates),
            figure(each.registers, "d"),
            figure(each.spill_bytes, "d"),
        ]
        for each in standings
    ]
    unit = "TFLOP/s" if rows[0].flops else "GB/s"
    show(table([key, "mean, us", unit, "registers", "spills"], cells))
    say(f"on {'; '.join(row.name for row in rows)}", "dim")
    for each in standings:
        if each.objection:
            say(f"{each.name}: {each.objection}", "yellow")
    say()
