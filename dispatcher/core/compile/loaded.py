"""The kernels that each device has loaded, kept true to their files.

`run` and `prepare` read every file again. The hot path looks only at those that a plugin's author may be
editing, and only by their timestamps. No binary is ever unloaded: queued work or a graph may still need it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dispatcher.core.compile.cache import cache_key, compile_cached
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.kernel import Kernel, Source
from dispatcher.errors import CompileError, UnsupportedError
from dispatcher.support.forks import delays_forks
from dispatcher.support.resources import KERNEL_DIR

_INSTALLED = {"site-packages", "dist-packages"}
_COARSEST_TIMESTAMP_NS = 2 * 10**9


@dataclass(frozen=True)
class Loaded:
    function: Any
    digest: str
    stamps: tuple[tuple[str, object], ...]
    """Each watched file, and its `_stamp` when it was read."""

    def is_untouched(self) -> bool:
        return all(stamp is not None and _stamp(path) == stamp for path, stamp in self.stamps)


class Edition:
    current = object()
    """Changes whenever a function that was handed out may no longer be launched."""

    @classmethod
    def end(cls) -> None:
        cls.current = object()


_functions: dict[tuple[KernelDevice, object], Loaded] = {}


def functions_of(device: KernelDevice, kernels: Sequence[Kernel], stream: int) -> list[Loaded]:
    """The kernels as they are loaded, after loading those that are missing or whose watched files changed."""
    found = []
    for kernel in kernels:
        loaded = _functions.get((device, kernel.key))
        if loaded is None or (loaded.stamps and not loaded.is_untouched()):
            load_kernels(device, kernels, stream)
            return [_functions[device, kernel.key] for kernel in kernels]
        found.append(loaded)
    return found


@delays_forks()
def load_kernels(device: KernelDevice, kernels: Iterable[Kernel], stream: int) -> None:
    """Reads the kernels' files. Compiles, side by side, and loads those whose text the device lacks."""
    missing = []
    for kernel in {kernel.key: kernel for kernel in kernels}.values():
        source, known = kernel.source(device.arch), _functions.get((device, kernel.key))
        digest, stamps = cache_key(device.compiler, source), _stamps(kernel, source)
        if known is not None and known.digest == digest:
            _functions[device, kernel.key] = Loaded(known.function, digest, stamps)
        else:
            _expect_loadable(device, kernel, stream)
            missing.append((kernel, source, digest, stamps))

    def build(job: tuple[Kernel, Source]) -> bytes:
        try:
            return compile_cached(device.compiler, job[1])
        except CompileError as error:
            raise job[0].explained(error) from error.__cause__

    sources = [job[:2] for job in missing]
    if len(sources) <= 1:
        binaries = list(map(build, sources))
    else:
        with ThreadPoolExecutor(min(len(sources), os.cpu_count() or 1)) as pool:
            binaries = list(pool.map(build, sources))
    for (kernel, _, digest, stamps), binary in zip(missing, binaries, strict=True):
        replaces = (device, kernel.key) in _functions
        _functions[device, kernel.key] = Loaded(device.load(kernel, binary), digest, stamps)
        if replaces:
            Edition.end()


def _expect_loadable(device: KernelDevice, kernel: Kernel, stream: int) -> None:
    if device.is_capturing(stream):
        raise UnsupportedError(
            f"the kernel {kernel.entry} is not loaded, and cannot be while a graph is being captured; "
            "call prepare() with such tensors before the capture"
        )
    if kernel.shared_bytes > device.arch.shared_per_block:
        raise UnsupportedError(
            f"the kernel {kernel.entry} wants {kernel.shared_bytes} bytes of shared memory; "
            f"{device.arch.name} has {device.arch.shared_per_block}"
        )


def _stamps(kernel: Kernel, source: Source) -> tuple[tuple[str, object], ...]:
    paths = [os.fspath(path) for path in kernel.files(source) if _is_watched(path)]
    return tuple((path, _stamp(path)) for path in paths)


def _is_watched(path: Path) -> bool:
    """An upgrade must not put new kernels under the old plans of a running server."""
    return not (path.is_relative_to(KERNEL_DIR) or _INSTALLED.intersection(path.parts))


def _stamp(path: str) -> object:
    """None for a file that is gone, or so new that another edit could get the same timestamp."""
    try:
        status = os.stat(path)  # noqa: PTH116  (The hot path.)
    except OSError:
        return None
    if abs(time.time_ns() - status.st_ctime_ns) < _COARSEST_TIMESTAMP_NS:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Edition.end)
