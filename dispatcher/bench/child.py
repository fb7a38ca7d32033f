"""What the child processes do. Each function takes `send` first, and reports through it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dispatcher.bench.calls import InputSets, peer_call, planned
from dispatcher.bench.compiling import kernel_device
from dispatcher.bench.measure import DeviceLost, Measurement, blank_result
from dispatcher.bench.messages import Lost, Survey, Working
from dispatcher.bench.request import BenchRequest
from dispatcher.bench.results import BenchMachine
from dispatcher.bench.row import Ours, Peer
from dispatcher.plugin import Source

Send = Callable[[Any], None]


def survey(send: Send, request: BenchRequest) -> None:
    """Finds the rows, the ceilings and everything that can be compiled ahead."""
    gpu = request.gpu()
    device = kernel_device(gpu.target)
    rows = request.rows(device.arch)
    machine = BenchMachine(device.name, device.arch.name, gpu.versions(), *gpu.ceilings())
    found = Survey(gpu.target, device.arch, machine, [blank_result(row, {}) for row in rows])
    sources: dict[object, Source] = {}
    packed_configs = []
    for index, row in enumerate(rows):
        if any(isinstance(peer, Peer) and peer.compiled for peer in row.peers):
            found.compiled_peers.append(index)
        if row.ours.pack and not request.tune:
            if row.ours.config in packed_configs:
                continue  # Packing costs more than a kernel that is then compiled late.
            packed_configs.append(row.ours.config)
        inputs = InputSets(row, gpu)
        for ours in row.contenders:
            if isinstance(ours, Ours):
                with suppress(Exception):  # It fails again when it is measured, and is reported there.
                    _, kernels = planned(ours, inputs.packed(ours, inputs.arguments(ours)), device.arch)
                    found.sources[index, ours.name] = [
                        sources.get(each.key) or sources.setdefault(each.key, each.source(device.arch))
                        for each in kernels
                    ]
    send(found)


def warm_peers(send: Send, request: BenchRequest, index: int) -> None:
    """Fills the disk cache of `torch.compile` for one row."""
    _compile_in_process()
    gpu = request.gpu()
    row = request.rows(kernel_device(gpu.target).arch)[index]
    inputs = InputSets(row, gpu)
    for peer in row.peers:
        if isinstance(peer, Peer) and peer.compiled:
            with suppress(Exception):
                peer_call(peer)(**inputs.arguments(peer))
    gpu.synchronize()


def measure(
    send: Send,
    request: BenchRequest,
    machine: BenchMachine,
    first: int,
    excluded: Mapping[int, Mapping[str, str]],
) -> None:
    """Measures the rows from `first` on. `excluded` holds, by row, the contenders that must not run."""
    _compile_in_process()
    gpu = request.gpu()
    rows = request.rows(kernel_device(gpu.target).arch)
    for index in range(first, len(rows)):
        measurement = Measurement(rows[index], gpu, machine, lambda *state: send(Working(*state)))
        try:
            send(measurement.run(request.seconds, excluded.get(index, {})))
        except DeviceLost as error:
            send(Lost(str(error)))
            return
        del measurement
        gpu.release_memory()


def _compile_in_process() -> None:
    # Otherwise each process starts a pool of its own, with a worker for every core.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
