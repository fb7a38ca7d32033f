"""The sanitizer's public face: how to turn it on, and what it reports."""

from __future__ import annotations

import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from dispatcher.errors import InputError, LaunchError, UnsupportedError

HAS_SANITIZER = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")

_VARIABLE = "DISPATCHER_EMU_SANITIZE"


@dataclass(frozen=True)
class Location:
    """A line of a kernel's source. `file` is the name by which it is included."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class SanitizerError(LaunchError):
    """The first fault of a sanitized launch. The launch stopped there, so its outputs are incomplete."""

    kind: str
    """`out-of-bounds`, `misaligned`, `unwritten`, `race`, `divergence` or `deadlock`."""
    kernel: str
    block: tuple[int, int, int]
    thread: int
    """The index in the block."""
    lane: int
    """The index in the wave."""
    stack: tuple[Location, ...]
    """The faulty line, then the lines that called it. Lines of the `arch/` headers are left out."""
    other_stack: tuple[Location, ...]
    """The other access of a race, or the other barrier; else empty."""


@dataclass(frozen=True)
class SharedAccess:
    """What one access to shared memory in the source cost, summed over all waves and launches."""

    kernel: str
    arch: str
    stack: tuple[Location, ...]
    writes: bool
    width: int
    """Bytes for each lane."""
    instructions: int
    cycles: int
    conflicts: int
    """The cycles that a layout with no conflict would save."""
    ways: int
    """The most cycles that one group of lanes took; 1 with no conflict."""

    def __str__(self) -> str:
        return (
            f"{' < '.join(map(str, self.stack))}: {self.width}-byte {'write' if self.writes else 'read'} in "
            f"{self.kernel} on {self.arch}, {self.ways}-way, {self.conflicts} of {self.cycles} cycles lost"
        )


class SanitizerReport:
    """What the launches inside `sanitize()` did. Faults are raised, not listed here."""

    def __init__(self) -> None:
        self.launches = 0
        self._accesses: dict[object, SharedAccess] = {}
        self._lock = threading.Lock()

    @property
    def shared_accesses(self) -> list[SharedAccess]:
        """Every access to shared memory, those with the most conflicts first."""
        with self._lock:
            return sorted(self._accesses.values(), key=lambda access: -access.conflicts)

    @property
    def bank_conflicts(self) -> list[SharedAccess]:
        """The accesses that have conflicts."""
        return [access for access in self.shared_accesses if access.conflicts]

    def __str__(self) -> str:
        conflicts = self.bank_conflicts
        heading = f"sanitized launches: {self.launches}; accesses with bank conflicts: {len(conflicts)}"
        return "\n".join([heading, *(f"  {access}" for access in conflicts)])

    def _add(self, accesses: Iterable[SharedAccess]) -> None:
        with self._lock:
            self.launches += 1
            for access in accesses:
                key = (access.kernel, access.arch, access.stack, access.writes, access.width)
                old = self._accesses.get(key)
                self._accesses[key] = access if old is None else _merged(old, access)


_open_reports: list[SanitizerReport] = []
_poisons: ContextVar[Mapping[str, int] | None] = ContextVar("poisons", default=None)
"""Set while a thread has its own launches sanitized."""


@contextmanager
def sanitize() -> Iterator[SanitizerReport]:
    """Sanitizes every emulated launch of this process, from any thread, until the block ends.

    A fault raises `SanitizerError` from the call that launched it. Launches on a GPU are not touched, so a
    block with no emulated launch, which has shown nothing, ends in an `UnsupportedError`.
    """
    report = SanitizerReport()
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)
    if not report.launches:
        raise UnsupportedError(
            "nothing was sanitized: no kernel ran on the emulator. Name a target such as 'emu:sm_80'"
        )


@contextmanager
def sanitize_own_launches(poisons: Mapping[str, int]) -> Iterator[None]:
    """Those of this thread, on a system that has the sanitizer."""
    token = _poisons.set(poisons if HAS_SANITIZER else None)
    try:
        yield
    finally:
        _poisons.reset(token)


def poison_of(buffer: str) -> int:
    return (_poisons.get() or {}).get(buffer, -1)


def is_sanitizing() -> bool:
    value = os.environ.get(_VARIABLE, "").strip()
    if value not in ("", "0", "1"):
        raise InputError(f"{_VARIABLE} is {value!r}; expected 0 or 1")
    return value == "1" or bool(_open_reports) or _poisons.get() is not None


def reruns_failures() -> bool:
    """Unless the sanitizer was on the first time, or is set off."""
    return HAS_SANITIZER and not is_sanitizing() and not os.environ.get(_VARIABLE, "").strip()


def record_launch(accesses: Callable[[], Iterable[SharedAccess]]) -> None:
    for report in list(_open_reports):
        report._add(list(accesses()))


def _merged(old: SharedAccess, new: SharedAccess) -> SharedAccess:
    return replace(
        old,
        instructions=old.instructions + new.instructions,
        cycles=old.cycles + new.cycles,
        conflicts=old.conflicts + new.conflicts,
        ways=max(old.ways, new.ways),
    )
