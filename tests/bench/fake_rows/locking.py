import multiprocessing
from pathlib import Path

from dispatcher.bench.row import Peer
from tests.bench.fakes import FakeGpu, row


def _lock(q):
    """As the progress bars under torch.compile do."""
    before = set(Path("/dev/shm").glob("sem.mp-*"))
    FakeGpu.lock = multiprocessing.RLock()
    assert set(Path("/dev/shm").glob("sem.mp-*")) <= before, "a semaphore would outlive the process"


def rows():
    yield row("locking", "one", Peer("locker", _lock))
