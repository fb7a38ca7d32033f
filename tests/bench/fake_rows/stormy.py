import multiprocessing
import os
import signal
import time
import traceback
from dataclasses import replace
from pathlib import Path

from dispatcher.bench.row import Peer, Sweep
from dispatcher.ops.rope.variants import PortableRope
from tests.bench.fakes import FakeGpu, peer, row


def _crash(q):
    os.kill(os.getpid(), signal.SIGKILL)


def _fault(q):
    FakeGpu.lost = True


def _hang(q):
    FakeGpu.synchronize = lambda self: time.sleep(60)


def _lock(q):
    """As the progress bars under torch.compile do."""
    before = set(Path("/dev/shm").glob("sem.mp-*"))
    FakeGpu.lock = multiprocessing.RLock()
    assert set(Path("/dev/shm").glob("sem.mp-*")) <= before, "a semaphore would outlive the process"
    FakeGpu.elapsed += 1e-3


def rows():
    yield row("storm", "one", Peer("crash", _crash), Peer("fault", _fault), peer("fine", 2))
    yield row("storm", "two", Peer("crash", _crash), Peer("hang", _hang), peer("fine", 2))
    yield row("storm", "three", Peer("crash", _crash), Peer("locker", _lock), peer("fine", 2))


class _Crashing(PortableRope):
    def plan(self, call, arch):
        if all(frame.name != "survey" for frame in traceback.extract_stack()):  # That plans it too.
            _crash(None)
        return super().plan(call, arch)


class _Wrong(PortableRope):
    def plan(self, call, arch):
        return super().plan(replace(call, config=call.config.model_copy(update={"base": 3.0})), arch)


def sweeps(arch):
    candidates = {"Crashing()": _Crashing(), "Wrong()": _Wrong(), "Good()": PortableRope()}
    yield Sweep(
        '("key", 1)', candidates, [row("", name, peer("peer", 2)) for name in ("one", "two")], "Crashing()"
    )
