"""Builds and inspects a config's kernels, for `dispatcher compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dispatcher.core.call.dispatcher import Dispatcher
from dispatcher.core.compile.cache import cache_key
from dispatcher.core.contract.backend import Compiler
from dispatcher.core.contract.kernel import Kernel, Source
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import CompileError, InputError, UnsupportedError
from dispatcher.hardware.architecture import Architecture
from dispatcher.hardware.occupancy import occupancy
from dispatcher.support.files import Kind, whole_file


@dataclass(frozen=True)
class _Job:
    arch: Architecture
    compiler: Compiler
    kernel: Kernel
    source: Source

    @property
    def name(self) -> str:
        return f"{self.kernel.entry}-{cache_key(self.compiler, self.source)[:6]}"

    def folder(self, out: Path) -> Path:
        return out / self.arch.name / self.name


def build_all(
    dispatcher: Dispatcher, inputs: Mapping[str, Any], architectures: Sequence[Architecture], out: Path | None
) -> list[dict[str, Any]]:
    """A report for each kernel that such calls may launch. Its files go under `out`."""
    jobs = []
    for arch in architectures:
        compiler = _compiler(arch)
        jobs += [_Job(arch, compiler, each, each.source(arch)) for each in dispatcher.kernels(arch, **inputs)]
    if out is not None:
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file; expected a folder")
        out.mkdir(parents=True, exist_ok=True)
        for job in jobs:
            _write_source(job.source, job.folder(out) / "source")
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # After an error, `map` cancels the rest.
        return list(pool.map(lambda job: _build(job, out), jobs))


def _compiler(arch: Architecture) -> Compiler:
    for name in registry().ranked_backends():
        if (compiler := registry().backend(name).compiler(arch)) is not None:
            return compiler
    raise UnsupportedError(f"no backend compiles for {arch.name}; `dispatcher devices` lists broken plugins")


def _write_source(source: Source, folder: Path) -> None:
    """The folder's name has the source's hash, so a file that differs there is the user's edit."""
    for name, text in {_main_name(source): source.main, **source.headers}.items():
        path, content = folder / name, text.encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path, _unedited(content)) as file:
            file.write(content)


def _unedited(content: bytes) -> Kind:
    return Kind("the source as it was written", lambda path: path.read_bytes() == content)


def _main_name(source: Source) -> str:
    return f"{source.entry}.main.cpp"


def _build(job: _Job, out: Path | None) -> dict[str, Any]:
    kernel, source = job.kernel, job.source
    try:
        binary, resources = job.compiler.inspect(source)
    except CompileError as error:
        raise kernel.explained(error) from None
    files = {}
    if out is not None:
        folder = job.folder(out)
        files = {
            "source": folder / "source" / _main_name(source),
            "binary": folder / f"{kernel.entry}{job.compiler.binary_suffix}",
            "assembly": folder / f"{kernel.entry}{resources.assembly_suffix}",
        }
        for kind, content in (("binary", binary), ("assembly", resources.assembly.encode())):
            with whole_file(files[kind], Kind.like(f"a kernel's {kind}", content)) as file:
                file.write(content)
    return {
        "arch": job.arch.name,
        "compiler": job.compiler.name,
        "name": job.name,
        "entry": kernel.entry,
        "constants": kernel.constants,
        "threads": kernel.threads,
        "registers": resources.registers,
        "spill_bytes": resources.spill_bytes,
        "scratch_bytes": resources.scratch_bytes,
        "shared_bytes": kernel.shared_bytes + resources.static_shared_bytes,
        "occupancy": occupancy(
            job.arch, kernel.threads, resources.registers, kernel.shared_bytes + resources.static_shared_bytes
        ),
        "warnings": resources.warnings,
        "files": files,
    }
