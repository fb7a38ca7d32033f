"""Runs a launch on the instrumented build of its kernel, and words what the runtime found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from dispatcher.errors import UnsupportedError
from dispatcher.plugin import Architecture, Kernel, compile_cached
from dispatcher_emu.abi import FAULTS, BankRule, Inspection, Job, Region
from dispatcher_emu.banks import WIDTHS, bank_rule
from dispatcher_emu.compiler import instrumenting_compiler
from dispatcher_emu.debug_info import DebugInfo
from dispatcher_emu.runtime import load_kernel, runtime
from dispatcher_emu.sanitizer import (
    HAS_SANITIZER,
    Location,
    SanitizerError,
    SharedAccess,
    poison_of,
    record_launch,
)
from dispatcher_emu.toolchain import Toolchain, find_toolchain


class _InstrumentedKernel:
    def __init__(self, kernel: Kernel, arch: Architecture, toolchain: Toolchain) -> None:
        if not HAS_SANITIZER:
            raise UnsupportedError("the sanitizer needs Linux on x86-64 or AArch64")
        source = kernel.source(arch)
        binary = compile_cached(instrumenting_compiler(toolchain), source)
        self._name, self._arch, self._files = kernel.entry, arch, source.headers
        self._address = load_kernel(kernel, binary)
        self._debug = DebugInfo(binary, kernel.entry, [*source.headers, "emu/runtime.h", "emu/cuda.h"])
        base = self._address - self._debug.entry_address
        self._blank = Inspection(Region(base, base + self._debug.size))
        for writes in (False, True):
            self._blank.rules[writes][:] = [BankRule(*bank_rule(arch, writes, width)) for width in WIDTHS]

    def run(self, plain: Job, params: bytes, spans: Mapping[str, tuple[int, int]] | None) -> None:
        job = Job.from_buffer_copy(plain)
        job.kernel = self._address
        regions = [Region(*span, name.encode(), poison_of(name)) for name, span in (spans or {}).items()]
        inspection = Inspection.from_buffer_copy(self._blank)
        inspection.regions = (Region * len(regions))(*regions)
        inspection.region_count = -1 if spans is None else len(regions)
        runtime().run(self._name, job, params, inspection, partial(self._review, inspection))

    def _review(self, found: Inspection, message: str) -> None:
        if found.fault:
            raise self._error(found, message)
        record_launch(partial(self._accesses, found))

    def _accesses(self, found: Inspection) -> Iterator[SharedAccess]:
        for site in found.sites[1 : found.site_count]:
            if site.instructions:
                where = (self._name, self._arch.name, self._debug.stack(site.frames))
                costs = (site.instructions, site.cycles, site.conflicts, site.ways)
                yield SharedAccess(*where, bool(site.writes), site.width, *costs)

    def _error(self, found: Inspection, message: str) -> SanitizerError:
        kind, block = FAULTS[found.fault], tuple(found.block)
        stack, other = (self._debug.stack(found.sites[i].frames) for i in (found.site, found.other_site))
        wave, lane = divmod(found.thread, self._arch.wave_size)
        who = f"block {block}, thread {found.thread} (lane {lane} of wave {wave})"
        lines = [f"{kind} in kernel {self._name} on {self._arch.name}: {who} {message}"]
        lines += self._quote("at", stack) + self._quote("the other is at", other)
        error = SanitizerError("\n".join(lines))
        error.kind, error.kernel, error.block = kind, self._name, block
        error.thread, error.lane, error.stack, error.other_stack = found.thread, lane, stack, other
        return error

    def _quote(self, heading: str, stack: tuple[Location, ...]) -> list[str]:
        quoted = []
        for depth, place in enumerate(stack):
            text = "".join(self._files.get(place.file, "").split("\n")[place.line - 1 : place.line])
            quoted.append(f"  {'  called from' if depth else heading} {place}: {text.strip()}")
        return quoted


_kernels: dict[object, _InstrumentedKernel] = {}


def run_sanitized(
    kernel: Kernel,
    arch: Architecture,
    job: Job,
    params: bytes,
    spans: Mapping[str, tuple[int, int]] | None,
) -> None:
    """With no `spans`, accesses to global memory are not held against any bounds."""
    toolchain = find_toolchain()
    key = (kernel.key, job.kernel, arch, toolchain)  # An edited file is loaded at another address.
    if key not in _kernels:
        _kernels[key] = _InstrumentedKernel(kernel, arch, toolchain)
    _kernels[key].run(job, params, spans)
