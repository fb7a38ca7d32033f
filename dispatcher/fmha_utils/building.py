"""Compiles configs ahead of their runs, one or many at a time."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from dispatcher.core.compile.cache import cache_dir
from dispatcher.core.plugins.targets import get_device, parse_target
from dispatcher.errors import InputError
from dispatcher.fmha_utils.config import FmhaKernelConfig, translate
from dispatcher.fmha_utils.runner import FAILURES, FmhaRunner, reason
from dispatcher.fmha_utils.tiles import Tile, near_tile, wanted_tile
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.plugin import Architecture, KernelDevice, compile_cached
from dispatcher.support.files import Kind, whole_file

Folder: TypeAlias = str | os.PathLike[str]


@dataclass
class FmhaSetupResult:
    """A config's runner, or the reason that it has none."""

    success: bool
    config: FmhaKernelConfig | None = None
    runner: FmhaRunner | None = None
    library_path: str = ""
    """The folder that holds the compiled kernels: one under `output_dir`, or else the compile cache."""
    error: str = ""
    build_time_s: float = 0.0


@dataclass(frozen=True)
class _Build:
    binaries: dict[str, bytes]
    """By file name."""
    seconds: float


def setup_fmha_dispatcher(
    config: FmhaKernelConfig, output_dir: Folder | None = None, verbose: bool = False
) -> FmhaSetupResult:
    """Compiles the kernels of `config`, and gives its runner. `output_dir` gets a copy of the binaries."""
    return setup_multiple_fmha_dispatchers([config], output_dir, verbose)[0]


def setup_multiple_fmha_dispatchers(
    configs: Iterable[FmhaKernelConfig],
    output_dir: Folder | None = None,
    verbose: bool = False,
    max_workers: int | None = None,
    executor: Executor | None = None,
    progress_callback: Callable[[str, int, int], object] | None = None,
) -> list[FmhaSetupResult]:
    """Sets the configs up in parallel, on `executor` or else on `max_workers` threads. Results are in order.

    `progress_callback("compile", done, total)` is called as each config ends, whether or not it failed.
    """
    configs = list(configs)
    results: dict[int, FmhaSetupResult] = {}

    def finish(index: int, result: FmhaSetupResult) -> None:
        results[index] = result
        if verbose:
            outcome = f"built in {result.build_time_s:.1f} s" if result.success else f"failed: {result.error}"
            print(f"  {getattr(result.config, 'name', index)}: {outcome}")
        if progress_callback is not None:
            progress_callback("compile", len(results), len(configs))

    # Configs that differ only in fields that steer nothing share one build.
    users: dict[tuple[AttentionConfig, Architecture | None, Tile], list[int]] = defaultdict(list)
    for index, config in enumerate(configs):
        try:
            if max_workers is not None and not (isinstance(max_workers, int) and max_workers >= 0):
                raise InputError(f"max_workers is {max_workers!r}; expected a count, or None for all cores")
            users[_resolve(config)].append(index)
        except FAILURES as error:
            finish(index, FmhaSetupResult(False, config, error=reason(error)))
    if users:
        pool = nullcontext(executor) if executor else ThreadPoolExecutor(max_workers or os.cpu_count())
        with pool as workers:
            builds = {workers.submit(_build, *job): job for job in users}
            for build in as_completed(builds):
                for index in users[builds[build]]:
                    finish(index, _conclude(configs[index], builds[build][0], build, output_dir))
    return [results[index] for index in range(len(configs))]


class FmhaRegistry:
    """A list of configs that are built together."""

    def __init__(self, name: str = "fmha") -> None:
        self.name = name
        self._configs: list[FmhaKernelConfig] = []

    def register_kernel(self, config: FmhaKernelConfig) -> None:
        """Adds a config. Nothing is checked or compiled until `build`."""
        self._configs.append(config)

    def __len__(self) -> int:
        return len(self._configs)

    def build(self, verbose: bool = False, max_workers: int | None = None) -> list[FmhaSetupResult]:
        """A result for each config, in order."""
        return setup_multiple_fmha_dispatchers(self._configs, verbose=verbose, max_workers=max_workers)


def _resolve(config: object) -> tuple[AttentionConfig, Architecture | None, Tile]:
    """The architecture is None where the target runs whole ops, and so has nothing to compile."""
    if not isinstance(config, FmhaKernelConfig):
        kind = f"{type(config).__module__}.{type(config).__name__}"
        raise InputError(f"config is a {kind}; expected a dispatcher.fmha_utils.FmhaKernelConfig")
    native = translate(config)
    device = get_device(str(native.target))
    tile = wanted_tile(config.tile_m0, config.tile_n0)
    return native, device.arch if isinstance(device, KernelDevice) else None, tile


def _build(config: AttentionConfig, arch: Architecture | None, tile: Tile) -> _Build:
    """Fills the compile cache. It touches no GPU, so it may run in a forked process."""
    start, binaries = time.perf_counter(), {}
    if arch is not None:
        backend, name = parse_target(str(config.target))
        compiler = backend.compiler(arch) or backend.device(name).compiler  # type: ignore[attr-defined]
        for number, kernel in enumerate(near_tile(config, tile).kernels(arch)):
            file = f"{number}-{kernel.entry}-{arch.name}{compiler.binary_suffix}"
            binaries[file] = compile_cached(compiler, kernel.source(arch))
    return _Build(binaries, time.perf_counter() - start)


def _conclude(
    config: FmhaKernelConfig, native: AttentionConfig, future: Future[_Build], output_dir: Folder | None
) -> FmhaSetupResult:
    try:
        build, folder = future.result(), cache_dir()
        if output_dir is not None:
            folder = Path(output_dir) / re.sub(r"[^\w=.-]", "_", config.name)
            folder.mkdir(parents=True, exist_ok=True)
            for file, binary in build.binaries.items():
                with whole_file(folder / file, Kind.like("a compiled kernel", binary)) as written:
                    written.write(binary)
    except (*FAILURES, OSError) as error:
        return FmhaSetupResult(False, config, error=reason(error))
    runner = FmhaRunner(config, native.target, len(build.binaries), str(folder))
    return FmhaSetupResult(True, config, runner, str(folder), "", build.seconds)
