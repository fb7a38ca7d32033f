"""Keeps memory alive for queued work that its allocator knows nothing of.

No lock is taken, as the garbage collector may come here at any time: each step is one operation of a
dict or a list.
"""

from __future__ import annotations

import gc
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from typing import TypeAlias

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.plugins.gpus import refuse_inherited
from dispatcher.errors import DispatcherError

_Table: TypeAlias = OrderedDict[object, tuple[Callable[[], bool], Sequence[object]]]

# Apart, so that the many long-lived holds of graphs do not delay the release of temporaries.
_queued: _Table = OrderedDict()
_captured: _Table = OrderedDict()
_parents: list[_Table] = []

_RETURNED_BYTES, _RETURNED_COUNT = 2**28, 256
_returned: list[tuple[KernelDevice, int, object]] = []


class Loan:
    """Holds memory of the backend's that another library uses on a stream of its own.

    It may give the loan up with work still queued, and may have destroyed that stream by then. So the memory
    is reused only after a wait for the whole device, and many loans share one such wait.
    """

    def __init__(self, device: KernelDevice, nbytes: int, owner: object) -> None:
        weakref.finalize(self, _take_back, (device, nbytes, owner)).atexit = False


def keep_alive(device: KernelDevice, stream: int, owners: Sequence[object]) -> None:
    """Holds `owners` until all that is queued on `stream` has ended, or the graph being captured is gone."""
    if device.is_capturing(stream):
        _release(_captured)
        _captured[object()] = (device.mark_graph(stream), owners)
        return
    # A later mark covers an earlier one, so a weight that is used again and again is held once.
    key = (stream, get_ident(), *map(id, owners))
    if key not in _queued:
        _release(_queued)
    _queued[key] = (device.mark(stream), owners)


def release_finished() -> None:
    """Lets go of all that the device is done with. It waits for nothing."""
    _release(_queued, thorough=True)
    _release(_captured, thorough=True)


def _take_back(loan: tuple[KernelDevice, int, object]) -> None:
    _returned.append(loan)
    if len(_returned) < _RETURNED_COUNT and sum(nbytes for _, nbytes, _ in _returned) < _RETURNED_BYTES:
        return
    loans = []
    with suppress(IndexError):
        while True:
            loans.append(_returned.pop())
    try:
        for device in {device for device, _, _ in loans}:
            refuse_inherited(device)
            device.synchronize_all()
    except DispatcherError:  # Nobody could catch it here, and the next call will raise it.
        _returned.extend(loans)


def _release(table: _Table, thorough: bool = False) -> None:
    """Unless `thorough`, it stops at the first hold that is still needed, which goes to the back."""
    for _ in range(len(table)):
        try:
            key, hold = table.popitem(last=False)
        except KeyError:
            return
        if not hold[0]():
            table.setdefault(key, hold)
            if not thorough:
                return


def _after_full_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2:
        release_finished()


def _disown() -> None:
    """A child may neither ask its parent's GPU, nor free memory on it."""
    for table in (_queued, _captured):
        _parents.append(table.copy())
        table.clear()


gc.callbacks.append(_after_full_collection)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
