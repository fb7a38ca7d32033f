"""A GPU for the benchmark to run on where there is none: the emulator, and a clock that calls move."""

from dataclasses import dataclass
from functools import partial

import torch

from dispatcher import RopeConfig
from dispatcher.bench.request import BenchRequest
from dispatcher.bench.results import BenchMachine
from dispatcher.bench.row import Ours, Peer, Row

CONFIG = RopeConfig(data_type="bf16", hdim=64)
INPUT_BYTES = 1024
SETS = 3
MACHINE = BenchMachine("fake", "sm_80", {}, stream_gbps=1e-3, matrix_tflops=1.0)


class FakeGpu:
    """A call of ours takes 1 us, and a peer's whatever it adds to `elapsed`."""

    target, device, l2_bytes = "emu:sm_80", torch.device("cpu"), INPUT_BYTES * SETS // 32
    last_cache_bytes = l2_bytes
    elapsed = 0.0
    lost = False

    def versions(self):
        return {"torch": "fake"}

    def ceilings(self):
        return MACHINE.stream_gbps, MACHINE.matrix_tflops

    def synchronize(self):
        if FakeGpu.lost:
            raise RuntimeError("an illegal memory access was encountered")

    def release_memory(self):
        pass

    def capture(self, work):
        return work

    def time(self, replays):
        return [self._time(replay) for replay in replays]

    def _time(self, replay):
        FakeGpu.elapsed = 0.0
        replay()
        return FakeGpu.elapsed or SETS * 1e-6


@dataclass(frozen=True)
class FakeRequest(BenchRequest):
    seconds: float = 1e-6
    package: str = "tests.bench.fake_rows"

    def gpu(self):
        return FakeGpu()


def peer(name, microseconds, **options):
    return Peer(name, partial(_spend, microseconds), **options)


def _spend(microseconds, q):
    FakeGpu.elapsed += microseconds * 1e-6
    return q


def row(group, name, *peers, ours=None, **options):
    def inputs():
        return {"q": torch.randn(1, 4, 2, 64, dtype=torch.bfloat16)}

    return Row(group, name, ours or Ours(CONFIG), inputs, peers, **{"bytes": 2 * INPUT_BYTES} | options)
