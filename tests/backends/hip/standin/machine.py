"""The stand-in's hardware: memory that the host cannot touch, and streams that run only when waited for."""

import ctypes
import itertools
import mmap
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class MisuseError(Exception):
    """A call that AMD's runtime refuses, or after which a card would give a wrong answer."""


class Memory:
    """Addresses are never reused, so that a stale one is recognised."""

    def __init__(self):
        self.live = {}
        self._maps = []

    def allocate(self, size, device):
        pages = mmap.mmap(-1, size)
        pages.write(b"\xff" * size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._maps.append(pages)
        self.live[address] = (size, device)
        _libc.mprotect(address, size, 0)
        return address

    def used(self, device):
        return sum(size for size, owner in self.live.values() if owner == device)

    def spans(self, device):
        blocks = self.live.items()
        return {f"the block at {at:#x}": (at, at + size) for at, (size, owner) in blocks if owner == device}

    def require(self, address, size, device, what):
        blocks = self.live.items()
        if not any(at <= address <= at + n - size and owner == device for at, (n, owner) in blocks):
            raise MisuseError(f"{what} is not live memory of device {device}")

    @contextmanager
    def reachable(self):
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            yield
        finally:
            self._protect(0)

    def _protect(self, access):
        for address, (size, _) in self.live.items():
            _libc.mprotect(address, size, access)


@dataclass(eq=False)
class Graph:
    id: int = field(default_factory=itertools.count(1).__next__)
    work: list = field(default_factory=list)


@dataclass(eq=False)
class Stream:
    """No stream waits for another by itself, as with PyTorch's."""

    device: int
    memory: Memory
    pending: deque = field(default_factory=deque)
    graph: Graph | None = None
    ms: float = 0
    """When the work that has run so far ended."""

    def queue(self, work):
        (self.pending if self.graph is None else self.graph.work).append(work)

    def finish(self, until=lambda: False):
        if self.graph is not None:
            raise MisuseError("a wait for a stream that is being captured")
        while self.pending and not until():
            with self.memory.reachable():
                self.pending.popleft()()
