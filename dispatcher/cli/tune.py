"""`dispatcher tune`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli.common import Json, Target, conclude, print_json, say, show, table
from dispatcher.cli.timing import Only, Save, Seconds, Skip, figure, run_request, say_machine

if TYPE_CHECKING:
    from dispatcher.bench.results import BenchReport


def command(
    op: Annotated[str, typer.Argument(metavar="OP", help="The op whose tuning table to sweep.")],
    only: Only = None,
    skip: Skip = None,
    seconds: Seconds = 0.03,
    target: Target = None,
    save: Save = None,
    as_json: Json = False,
) -> None:
    """Compile, check and time every candidate for an op's tuning table, and print the winners."""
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
