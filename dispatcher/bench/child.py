"""What the worker processes do."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import torch

from dispatcher.bench.calls import InputSets, peer_call, planned
from dispatcher.bench.compiling import kernel_device
from dispatcher.bench.gpu import Gpu
from dispatcher.bench.measure import Measurement, blank_result
from dispatcher.bench.request import BenchRequest
from dispatcher.bench.results import BenchMachine, RowResult, Survey
from dispatcher.bench.row import Ours, Peer, Row
from dispatcher.plugin import Source
from dispatcher.support.worker_main import tell


def survey(request: BenchRequest) -> Survey:
    """Finds the rows, the ceilings and everything that can be compiled ahead."""
    gpu, rows = _open(request)
    device = kernel_device(gpu.target)
    machine = BenchMachine(device.name, device.arch.name, gpu.versions(), *gpu.ceilings())
    found = Survey(gpu.target, device.arch, machine, [blank_result(row, {}) for row in rows])
    sources: dict[object, Source] = {}
    for index, row in enumerate(rows):
        if any(isinstance(peer, Peer) and peer.compiled for peer in row.peers):
            found.compiled_peers.append(index)
        inputs = InputSets(row, gpu)
        for ours in row.contenders:
            if isinstance(ours, Ours):
                with suppress(Exception):  # It fails again when it is measured, and is reported there.
                    _, kernels = planned(ours, inputs.packed(ours, inputs.arguments(ours)), device)
                    found.sources[index, ours.name] = [
                        sources.get(each.key) or sources.setdefault(each.key, each.source(device.arch))
                        for each in kernels
                    ]
    return found


def warm_peers(request: BenchRequest, index: int) -> None:
    """Fills the disk cache of `torch.compile` for one row."""
    gpu, rows = _open(request)
    torch.compiler.reset()  # It allows a function only a few shapes.
    torch.cuda.empty_cache()
    inputs = InputSets(rows[index], gpu)
    for peer in rows[index].peers:
        if isinstance(peer, Peer) and peer.compiled:
            with suppress(Exception):
                peer_call(peer)(**inputs.arguments(peer))
    gpu.synchronize()


def measure(
    request: BenchRequest, machine: BenchMachine, index: int, excluded: Mapping[str, str]
) -> RowResult:
    """`excluded` holds the contenders that must not run, each with the cause."""
    gpu, rows = _open(request)
    gpu.release_memory()
    return Measurement(rows[index], gpu, machine, lambda *state: tell(state)).run(request.seconds, excluded)


@cache
def _open(request: BenchRequest) -> tuple[Gpu, list[Row]]:
    gpu = request.gpu()
    return gpu, request.rows(kernel_device(gpu.target).arch)
