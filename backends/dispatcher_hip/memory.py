"""Device memory, reused in stream order.

A released block waits for the next request of its size on the stream that it was made for, where earlier work
is ordered before later work. So a release makes no HIP call, and is safe from a finalizer, in any thread, and
during a capture. A block made during a capture belongs to that graph for good.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TypeAlias

from dispatcher.errors import OutOfMemoryError
from dispatcher_hip.runtime import HipError, HipRuntime

IDLE_LIMIT = 2**28
"""Idle blocks go back to the runtime when a new one is needed and they hold more bytes than this."""

_SMALLEST = 512
_Key: TypeAlias = tuple[int, int | None, int]
"""The stream, the capture, and the size."""


class Block:
    __slots__ = ("_idle", "ptr")

    def __init__(self, ptr: int, idle: list[int]) -> None:
        self.ptr, self._idle = ptr, idle

    def __del__(self) -> None:
        self._idle.append(self.ptr)


class Pool:
    """It takes no lock, as a finalizer may run at any time: each step is one atomic operation of a list."""

    def __init__(self, runtime: HipRuntime, index: int) -> None:
        self._runtime, self._index = runtime, index
        self._idle: dict[_Key, list[int]] = {}

    def allocate(self, nbytes: int, stream: int) -> Block:
        size, capture = _size_class(nbytes), self._runtime.capture_id(stream)
        idle = self._idle.setdefault((stream, capture, size), [])
        with suppress(IndexError):
            return Block(idle.pop(), idle)
        with self._runtime.on_device(self._index), self._runtime.beside_captures():
            # hipFree waits for the whole device, which a capture does not allow.
            if capture is None and sum(key[2] * len(blocks) for key, blocks in self._freeable()) > IDLE_LIMIT:
                self._free_idle()
            try:
                return Block(self._malloc(size), idle)
            except OutOfMemoryError:
                if capture is not None:
                    raise
            self._free_idle()
            return Block(self._malloc(size), idle)

    def _malloc(self, size: int) -> int:
        try:
            return int(self._runtime.call("hipMalloc", size))
        except HipError as error:
            if error.status == "hipErrorOutOfMemory":
                raise OutOfMemoryError(str(error)) from error
            raise

    def _freeable(self) -> list[tuple[_Key, list[int]]]:
        return [(key, blocks) for key, blocks in self._idle.copy().items() if key[1] is None]

    def _free_idle(self) -> None:
        for _, blocks in self._freeable():
            with suppress(IndexError):
                while True:
                    self._runtime.call("hipFree", blocks.pop())


def _size_class(nbytes: int) -> int:
    """Eight sizes to each power of two, so that a growing sequence finds blocks to reuse."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return max(nbytes + -nbytes % step, _SMALLEST)
