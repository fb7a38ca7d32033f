"""Builds and inspects a config's kernels, for `dispatcher compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dispatcher.cli.occupancy import occupancy
from dispatcher.core.architecture import Architecture
from dispatcher.core.backend import Compiler
from dispatcher.core.cache import cache_key
from dispatcher.core.dispatcher import Dispatcher
from dispatcher.core.files import whole_file
from dispatcher.core.kernel import Kernel
from dispatcher.core.registry import registry
from dispatcher.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class _Job:
    arch: Architecture
    compiler: Compiler
    kernel: Kernel


def build_all(
    dispatcher: Dispatcher, inputs: Mapping[str, Any], architectures: Sequence[Architecture], out: Path | None
) -> list[dict[str, Any]]:
    """A report for each kernel that such calls may launch. Its files go under `out`."""
    jobs = []
    for arch in architectures:
        compiler = _compiler(arch)
        jobs += [_Job(arch, compiler, kernel) for kernel in dispatcher.kernels(arch, **inputs)]
    if out is not None:
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file; expected a folder")
        out.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        return list(pool.map(lambda job: _build(job, out), jobs))
    finally:
        pool.shutdown(cancel_futures=True)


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
