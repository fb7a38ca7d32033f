"""`dispatcher compile`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from dispatcher.cli.common import ConfigArgument, Json, Sizes, print_json, say, show, table
from dispatcher.hardware.architectures import ARCHITECTURES, get_architecture
from dispatcher.support.spelling import lacking, match

_COLUMNS = ("kernel", "threads", "registers", "spills", "scratch", "shared", "waves/SIMD", "limited by")


def command(
    config: ConfigArgument,
    arch: Annotated[
        list[str],
        typer.Option("--arch", "-a", metavar="ARCH...", help="Such as sm_90 or gfx942; more may follow."),
    ],
    more: Annotated[list[str] | None, typer.Argument(metavar="ARCH", hidden=True)] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each kernel's source, binary and assembly here.")
    ] = None,
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this variant's kernels.")] = None,
    size: Sizes = None,
    as_json: Json = False,
) -> None:
    """Build a config's kernels with no GPU, and report registers, spills, shared memory and occupancy."""
    from dispatcher.cli.arguments import parse_sizes, read_config
    from dispatcher.cli.compiling import build_all
    from dispatcher.core.call.dispatcher import Dispatcher
    from dispatcher.core.call.samples import sample_inputs

    words = [config, *(more or ())]
    # After `--arch A B`, the parser cannot know which word is the config.
    config = next((word for word in words if not _is_architectures(word)), config)
    words.remove(config)
    names = (name for given in (*arch, *words) for name in given.split(","))
    architectures = list({each.name: each for each in map(get_architecture, names)}.values())
    dispatcher = Dispatcher(read_config(config), None, variant)
    inputs = sample_inputs(dispatcher.config, parse_sizes(dispatcher.config, size), 0)
    reports = build_all(dispatcher, inputs, architectures, out)
    if as_json:
        print_json({"op": dispatcher.op.name, "kernels": reports})
        return
    for each in architectures:
        _show([report for report in reports if report["arch"] == each.name])
    say("Spills and scratch are bytes for each thread, shared memory for each block.", "dim")
    if out is not None:
        say(f"Wrote {len(reports)} kernels under {out}")


def _is_architectures(word: str) -> bool:
    real = (match(name, ARCHITECTURES) or lacking(name, ARCHITECTURES) for name in word.split(","))
    return all(real) and not Path(word).is_file()


def _show(reports: Sequence[dict[str, Any]]) -> None:
    if not reports:
        return
    rows = [_row(report, reports) for report in reports]
    show(table(_COLUMNS, rows, f"{reports[0]['arch']}, by {reports[0]['compiler']}"))
    for report in reports:
        for warning in report["warnings"]:
            say(f"{report['name']}: {warning}", "yellow")
    say()


def _row(report: dict[str, Any], reports: Sequence[dict[str, Any]]) -> list[object]:
    kin = [other["constants"] for other in reports if other["entry"] == report["entry"]]
    distinct = [
        f" {name}={value}"
        for name, value in report["constants"].items()
        if any(constants.get(name) != value for constants in kin)
    ]
    fit = report["occupancy"]
    return [
        Text.assemble(report["name"], ("".join(distinct[:3]), "dim")),
        report["threads"],
        report["registers"],
        *(Text(str(report[key]), "red" if report[key] else "") for key in ("spill_bytes", "scratch_bytes")),
        report["shared_bytes"],
        f"{fit.waves_per_simd:g} of {fit.max_waves_per_simd}",
        fit.limited_by,
    ]
