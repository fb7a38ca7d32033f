"""Runs cases on one machine, in worker processes."""

from __future__ import annotations

import itertools
import math
import os
import queue
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dispatcher.core.check.diagnosis.findings import Diagnosis
from dispatcher.errors import DispatcherError, InputError, LaunchError, UnsupportedError
from dispatcher.support.workers import (
    Worker,
    WorkerLostError,
    Workers,
    WorkerTimeoutError,
    borrowed,
    usable_cores,
)
from dispatcher.validation import jobs
from dispatcher.validation.elements import PackedVector, Positions
from dispatcher.validation.pickling import register_packed
from dispatcher.validation.report import DeviceRecord, Outcome, Status

_OVERDUE = "no result within {:g} s; --timeout sets that limit"
_PROBE_SECONDS = 120
_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Settings:
    plugins: bytes
    check: str
    timeout: float
    workers: int | None
    untrusted: bool = False
    """Whether the suite has a user's own kernel."""


@dataclass
class Findings:
    """One case on some targets of one machine."""

    digest: str | None = None
    positions: dict[str, Positions] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    values: dict[str, dict[str, PackedVector]] = field(default_factory=dict)
    devices: dict[str, DeviceRecord] = field(default_factory=dict)


@dataclass(frozen=True)
class Offer:
    """What a machine can do."""

    targets: list[str]
    missing: dict[str, DispatcherError]
    slots: int
    """How many cases keep it busy."""
    notes: list[str]
    left_out: list[str] = field(default_factory=list)


class Machine:
    """A GPU has one worker, so it runs one case at a time. References and emulators share the others."""

    def __init__(self, settings: Settings, cores: int | None = None, cases: int = 0) -> None:
        """Workers for so many `cases` start side by side, and the others when they are needed."""
        self._settings = settings
        cores = usable_cores() if cores is None else cores
        self.notes: list[str] = []
        count = settings.workers or min(cores, _MAX_DEFAULT_WORKERS)
        # The workers share the cores, so NumPy's threads in each get a share.
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(cores // count, 1)))}
        self._workers = Workers(environment, partial(register_packed, settings.plugins), _OVERDUE)
        self._host = self._workers.pool(count)
        self._first_workers = self._workers.members[::-1][:cases]
        self._turns = itertools.count()
        self._devices: dict[str, queue.LifoQueue[Worker]] = {}
        self._targets: dict[str, queue.SimpleQueue[DeviceRecord]] = {}
        self._emulated: dict[str, DeviceRecord] = {}

    def open(self, targets: Sequence[str], spread: bool = False) -> Offer:
        """Finds the targets, or the default ones. With `spread`, a bare backend stands for all its GPUs."""
        for worker in self._first_workers:
            worker.start()
        with borrowed(self._host) as worker:
            found = worker.call(_PROBE_SECONDS, jobs.probe, list(targets), spread, self._settings.untrusted)
            seen = itertools.chain(*found.devices.values())
            if any(device.arch and not device.emulated for device in seen):
                worker.stop()  # It may hold a context on each GPU.
        for target, devices in found.devices.items():
            if devices[0].emulated:
                self._emulated[target] = devices[0]
                continue
            self._targets[target] = queue.SimpleQueue()
            for device in devices:
                self._targets[target].put(device)
                if device.target not in self._devices:
                    self._devices[device.target] = self._workers.pool(1)
        return Offer(
            list(found.devices), found.missing, len(self._workers.members), found.notes, found.left_out
        )

    def run(self, case: bytes, targets: Sequence[str]) -> list[Findings]:
        """Computes the reference once, and holds each target against it. Threads may call it at once."""
        timeout = self._settings.timeout
        emulated = all(target in self._emulated and self._emulated[target].arch for target in targets)
        emulators = list(targets) if emulated else []
        with tempfile.TemporaryDirectory(dir=self._workers.scratch) as folder:
            try:
                with borrowed(self._host) as worker:
                    reference = worker.call(
                        timeout, jobs.prepare, case, Path(folder, "parts"), self._settings.check, emulators
                    )
            except DispatcherError as error:
                message = f"while making the inputs and the reference: {error}"
                status = "invalid" if isinstance(error, InputError) else _status(error)
                return [Findings(outcomes={target: Outcome(target, status, message) for target in targets})]
            found = Findings(reference.digest, reference.positions)
            # Cases that run at once begin with different targets, and so share what each has compiled.
            turn = next(self._turns) % len(targets)
            for target in (*targets[turn:], *targets[:turn]):
                with self._device(target) as (device, worker):
                    found.devices[device.key] = device
                    found.outcomes[target], values = self._execute(worker, case, target, device, reference)
                if values is not None:
                    found.values[target] = values
        return [found]

    def abort(self) -> None:
        """Makes every `run` return at once."""
        self._workers.abort()

    def close(self) -> None:
        """For when no `run` is in progress."""
        self._workers.close()

    def _execute(
        self, worker: Worker, case: bytes, target: str, device: DeviceRecord, reference: jobs.Reference
    ) -> tuple[Outcome, dict[str, PackedVector] | None]:
        timeout = self._settings.timeout
        deadline = time.monotonic() + timeout
        try:
            outcome, values = worker.call(timeout, jobs.execute, case, target, device, reference, timeout)
        except DispatcherError as error:
            status, message, variant = _status(error), str(error), None
            has_launched = isinstance(error, LaunchError) and status != "timeout"
        else:
            return _rerun(worker, case, device, outcome, deadline) if outcome.diagnosis else outcome, values
        if status == "error":
            worker.stop()  # A fault sticks to a GPU's context, and would fail later cases.
        if status != "unsupported" and device.arch:
            with suppress(DispatcherError):
                variant = worker.call(timeout, jobs.variant_of, case, device)
        outcome = Outcome(target, status, message, device.key, variant)
        return _rerun(worker, case, device, outcome, deadline) if has_launched else outcome, None

    @contextmanager
    def _device(self, target: str) -> Iterator[tuple[DeviceRecord, Worker]]:
        if target in self._emulated:
            with borrowed(self._host) as worker:
                yield self._emulated[target], worker
        else:
            with (
                borrowed(self._targets[target]) as device,
                borrowed(self._devices[device.target]) as worker,
            ):
                yield device, worker


def _rerun(worker: Worker, case: bytes, device: DeviceRecord, outcome: Outcome, deadline: float) -> Outcome:
    """Under the sanitizer, in a call of its own, so that a crash or a hang there costs no outcome."""
    if not (device.emulated and device.arch):
        return outcome
    try:
        found = worker.call(max(math.ceil(deadline - time.monotonic()), 1), jobs.sanitize, case, device)
    except DispatcherError as error:
        found = f"could not run: {error}"
    if found is None or found == outcome.message:
        return outcome
    if outcome.diagnosis is None:
        return replace(outcome, message=f"{outcome.message}\n{Diagnosis(sanitizer=found)}")
    diagnosis = replace(outcome.diagnosis, sanitizer=found)
    return replace(outcome, message=f"{outcome.verdict}\n{diagnosis}", diagnosis=diagnosis)


def _status(error: DispatcherError) -> Status:
    if isinstance(error, WorkerLostError):
        return "timeout" if isinstance(error, WorkerTimeoutError) else "crashed"
    return "unsupported" if isinstance(error, UnsupportedError) else "error"
