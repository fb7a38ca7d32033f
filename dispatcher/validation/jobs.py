"""What runs inside a worker process: the search for devices, the reference, and one case on one target."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import pickle
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dispatcher.core.call.dispatcher import Dispatcher
from dispatcher.core.call.kernel_binding import call_on
from dispatcher.core.call.request import HostInputs, Request
from dispatcher.core.call.routing import Router
from dispatcher.core.call.sanitizing import sanitizer_finding
from dispatcher.core.call.unwritten import expect_written
from dispatcher.core.check.compare import judge
from dispatcher.core.check.diagnosis import diagnose
from dispatcher.core.check.diagnosis.error_map import ErrorMap
from dispatcher.core.check.verdict import Check
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.dtypes import Array, is_float, is_poison
from dispatcher.core.contract.op import Expected, Sample
from dispatcher.core.plugins.gpus import find_gpus
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device, parse_target
from dispatcher.errors import DispatcherError, InputError, UnsupportedError
from dispatcher.support.json_values import jsonable
from dispatcher.validation.case import Case
from dispatcher.validation.elements import Chooser, PackedVector, Positions, take
from dispatcher.validation.report import DeviceRecord, Outcome

EMULATED_PAIR = ("emu:gfx942", "emu:sm_80")
"""The targets of a machine with no GPU: one for each vendor."""

# More than `run` allows, since every target shares the one reference.
_FULL_SECONDS = 5.0


@dataclass(frozen=True)
class Reference:
    """A case's reference. Its parts are in a file of the machine's private scratch folder."""

    path: Path
    digest: str
    mode: str
    positions: dict[str, Positions]

    def parts(self) -> Iterator[Expected]:
        with self.path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


@dataclass
class Probed:
    """What a search for targets found."""

    devices: dict[str, list[DeviceRecord]] = field(default_factory=dict)
    missing: dict[str, DispatcherError] = field(default_factory=dict)
    """Why the other targets have no device."""
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """For each GPU that should have been a target and cannot be, why."""


def probe(targets: list[str], spread: bool, untrusted: bool = False) -> Probed:
    """Without targets, every GPU. With `spread`, a bare backend stands for all its GPUs.

    An `untrusted` kernel gets the emulators beside them: a card shows no race, and only its own wave size.
    """
    found = Probed(notes=[f"The plugin {f.plugin!r} is not loaded: {f.cause}" for f in registry().failures])
    if not targets:
        gpus = find_gpus()
        gpus.refuse_unusable("name the target 'emu'")
        found.left_out = [*gpus.unusable, *gpus.failures]
        names = [gpu.target.partition(":")[0] if spread else gpu.target for gpu in gpus.devices]
        targets = [*dict.fromkeys(names), *(EMULATED_PAIR if untrusted or not names else ())]
    for target in targets:
        try:
            backend, name = parse_target(target)
            devices = [backend.device(name)]
            if spread and name is None and backend.priority > 0:
                devices = list(backend.status().devices) or devices
            found.devices[target] = [describe(device) for device in devices]
        except InputError as error:
            found.missing[target] = InputError(str(error))
        except DispatcherError as error:
            found.missing[target] = UnsupportedError(str(error))
    for (first, one), (second, other) in itertools.combinations(found.devices.items(), 2):
        if one == other and len(one) == 1:
            found.notes.append(f"{first} and {second} are one device, which is not compared with itself.")
    return found


def describe(device: Device) -> DeviceRecord:
    arch = compiler = None
    if isinstance(device, KernelDevice):
        arch, compiler = device.arch.name, device.compiler.name
    details = {name: value for name, value in jsonable(device.details).items() if value != compiler}
    return DeviceRecord(
        socket.gethostname(), device.target, device.name, device.emulated, arch, compiler, details
    )


def digest_of(inputs: Mapping[str, Any]) -> str:
    """SHA-256 over names, dtypes, shapes and little-endian values."""
    digest = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        if isinstance(value, np.ndarray):
            digest.update(json.dumps([name, value.dtype.name, value.shape]).encode())
            dense = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
            digest.update(dense.reshape(-1).view(np.uint8).data)
        elif value is not None:
            digest.update(json.dumps([name, value if type(value) is float else jsonable(value)]).encode())
    return digest.hexdigest()


def prepare(packed_case: bytes, path: Path, mode: str, emulators: list[str]) -> Reference:
    """`emulators` are the case's targets if they are all emulators, which may find it too large."""
    case: Case = pickle.loads(packed_case)
    op = registry().op(case.config.op)
    inputs = case.arguments(emulators)
    request = Request(op, case.config, (), inputs, None)
    call, on_host = request.call, request.checked_inputs()
    if mode == "auto":
        mode = "full" if op.work(call).reference_seconds <= _FULL_SECONDS else "sample"
    # Seeded by the case, so that every machine checks the same rows.
    no_suspects = {name: np.zeros((0, spec.ndim), np.int64) for name, spec in call.outputs.items()}
    sample = None if mode == "full" else Sample(np.random.default_rng(case.seed), no_suspects)
    choosers = {name: Chooser(spec.shape) for name, spec in call.outputs.items()}
    with path.open("wb") as file:
        for part in op.expected(call, on_host, sample):
            pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            choosers[part.output].add(part.index, part.bound)
    positions = {name: chooser.positions() for name, chooser in choosers.items()}
    return Reference(path, digest_of(inputs), mode, positions)


def execute(
    packed_case: bytes, target: str, device: DeviceRecord, reference: Reference, timeout: float
) -> tuple[Outcome, dict[str, PackedVector] | None]:
    deadline = time.monotonic() + timeout
    case: Case = pickle.loads(packed_case)
    dispatcher = Dispatcher(case.config, device.target, case.variant)
    inputs = _inputs_on(device, case)
    if case.inputs is None and digest_of(inputs) != reference.digest:
        raise InputError(f"{case.config.op}'s sample_inputs gave other values for the same seed")
    result = dispatcher.run(**inputs, check="off")
    outputs: dict[str, Array] = {name: np.asarray(output) for name, output in result.outputs.items()}
    if not any(output.size for output in outputs.values()):
        raise UnsupportedError("the outputs are empty, so there is nothing to check")
    errors = ErrorMap(outputs)
    check = judge(outputs, reference.parts(), reference.mode, case.seed, errors=errors)
    if case.diagnosed and not check.passed:
        check = _diagnosed(check, errors, case, device, deadline)
    screens = device.arch is not None and not device.emulated
    if (
        check.passed
        and check.mode == "sample"
        and check.coverage < 1
        and (screens or any(map(_is_suspect, outputs.values())))
    ):
        # The shared sample could not know this output's suspects, so they need a reference of their own.
        inputs = case.arguments()
        check = dispatcher.verify(tuple(outputs.values()), **inputs, check="sample", seed=case.seed)
    if check.inconclusive:
        cause = str(check).removeprefix("inconclusive: ")
        return Outcome(target, "inconclusive", cause, device.key, result.variant), None
    if check.passed and not any((output == output).any() for output in outputs.values()):
        cause = "the reference is all NaN on these inputs, as the output of a kernel that writes nothing is"
        return Outcome(target, "inconclusive", cause, device.key, result.variant), None
    if check.passed and dispatcher.op.untrusted:
        request, router = case.request(), Router(case.config.op, case.variant)
        expect_written(request, HostInputs(request), outputs, get_device(device.target), router)
    outcome = Outcome(
        target,
        "passed" if check.passed else "failed",
        "" if check.passed and not check.estimated else str(check),
        device.key,
        result.variant,
        None if math.isnan(result.time_ms) else float(result.time_ms),
        check.max_abs,
        check.max_ratio,
        check.coverage,
        check.worst_output,
        check.worst_index,
        next(iter(check.diagnosis.heat_maps), None) if check.diagnosis else None,
        unbounded=check.unbounded,
        diagnosis=check.diagnosis,
    )
    return outcome, take(outputs, reference.positions)


def _diagnosed(check: Check, errors: ErrorMap, case: Case, device: DeviceRecord, deadline: float) -> Check:
    """In half the time that is left at most, so that the failure does not become a timeout."""
    request = case.request()
    arch = getattr(get_device(device.target), "arch", None)
    seconds = min(diagnose.SECONDS, (deadline - time.monotonic()) / 2)
    return diagnose.diagnosed(check, errors, request.op, request.call, HostInputs(request), arch, seconds)


def sanitize(packed_case: bytes, device: DeviceRecord) -> str | None:
    """What the sanitizer finds in a case that has failed or crashed, if the device has one."""
    case: Case = pickle.loads(packed_case)
    if not case.diagnosed:
        return None
    dispatcher = Dispatcher(case.config, device.target, case.variant)

    def run() -> None:
        dispatcher.run(**_inputs_on(device, case), check="off")

    return sanitizer_finding(dispatcher.op, get_device(device.target), case.work(), run)


def variant_of(packed_case: bytes, device: DeviceRecord) -> str | None:
    """What the case is routed to, for a run that gave no result to tell it."""
    case: Case = pickle.loads(packed_case)
    if case.variant is not None:
        return case.variant
    inputs = _inputs_on(device, case)
    out = inputs.pop("out", None)
    request = Request(registry().op(case.config.op), case.config, (), inputs, out)
    there = get_device(device.target)
    assert isinstance(there, KernelDevice)
    winner, _ = Router(case.config.op).route(call_on(request, there), there.arch)
    return None if winner is None else winner.name


def _inputs_on(device: DeviceRecord, case: Case) -> dict[str, Any]:
    """Made anew: a copy from another process would have lost its strides."""
    if case.inputs is not None:
        return case.inputs.laid_out(case.config, device.target)
    return case.arguments([device.target] if device.emulated and device.arch else [])


def _is_suspect(output: Array) -> bool:
    """Whether it holds NaN, infinity, or the poison of an element that was never written."""
    sound = np.isfinite(output) if is_float(output.dtype) else ~is_poison(output)
    return not sound.all()
