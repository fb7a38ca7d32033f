"""`dispatcher compile`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from dispatcher.cli.arguments import Sizes, parse_sizes, read_architecture
from dispatcher.cli.common import ConfigArgument, Json, print_json, read_config, say, show, table
from dispatcher.cli.occupancy import occupancy
from dispatcher.core.architecture import Architecture
from dispatcher.core.backend import Compiler
from dispatcher.core.cache import cache_key
from dispatcher.core.dispatcher import Dispatcher
from dispatcher.core.files import whole_file
from dispatcher.core.kernel import Kernel
from dispatcher.core.registry import registry
from dispatcher.core.samples import sample_inputs
from dispatcher.errors import InputError, UnsupportedError

_COLUMNS = ("kernel", "threads", "registers", "spills", "scratch", "shared", "waves/SIMD", "limited by")


@dataclass(frozen=True)
class _Job:
    arch: Architecture
    compiler: Compiler
    kernel: Kernel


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
    names = (name for given in (*arch, *(more or ())) for name in given.split(","))
    architectures = list({each.name: each for each in map(read_architecture, names)}.values())
    dispatcher = Dispatcher(read_config(config), None, variant)
    inputs = sample_inputs(dispatcher.config, parse_sizes(size), 0)
    jobs = []
    for each in architectures:
        compiler = _compiler(each)
        jobs += [_Job(each, compiler, kernel) for kernel in dispatcher.kernels(each, **inputs)]
    if out is not None:
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file; expected a folder")
        out.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        reports = list(pool.map(lambda job: _build(job, out), jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    if as_json:
        print_json({"op": dispatcher.op.name, "kernels": reports})
        return
    for each in architectures:
        _show([report for report in reports if report["arch"] == each.name])
    say("Spills and scratch are bytes for each thread, shared memory for each block.", "dim")
    if out is not None:
        say(f"Wrote {len(reports)} kernels under {out}")


def _compiler(arch: Architecture) -> Compiler:
    for name in registry().ranked_backends():
        if (compiler := registry().backend(name).compiler(arch)) is not None:
            return compiler
    raise UnsupportedError(f"no backend compiles for {arch.name}; `dispatcher devices` lists broken plugins")


def _build(job: _Job, out: Path | None) -> dict[str, Any]:
    kernel, source = job.kernel, job.kernel.source(job.arch)
    binary, resources = job.compiler.inspect(source)
    name = f"{kernel.entry}-{cache_key(job.compiler, source)[:6]}"
    files = {}
    if out is not None:
        folder = out / job.arch.name / name
        files = {
            "source": source.write(folder / "source"),
            "binary": folder / f"{kernel.entry}{job.compiler.binary_suffix}",
            "assembly": folder / f"{kernel.entry}{resources.assembly_suffix}",
        }
        for kind, content in (("binary", binary), ("assembly", resources.assembly.encode())):
            with whole_file(files[kind]) as file:
                file.write(content)
    return {
        "arch": job.arch.name,
        "compiler": job.compiler.name,
        "name": name,
        "entry": kernel.entry,
        "constants": kernel.constants,
        "threads": kernel.threads,
        "registers": resources.registers,
        "spill_bytes": resources.spill_bytes,
        "scratch_bytes": resources.scratch_bytes,
        "shared_bytes": kernel.shared_bytes + resources.static_shared_bytes,
        "occupancy": occupancy(job.arch, kernel, resources),
        "warnings": resources.warnings,
        "files": files,
    }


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
