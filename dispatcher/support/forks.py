"""Makes a fork wait until no other thread is in our code, bar the hot path.

A child has only the thread that forked. Any lock that another one held stays locked there: ours, that of a
module being imported, or that of a `cached_property`.
"""

from __future__ import annotations

# It and `logging` lock themselves for a fork. Their hooks must be older than ours, so as to run after it.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from contextlib import ContextDecorator

_PATIENCE_SECONDS = 30
"""The other thread may itself be waiting for the one that forks."""

_changed = threading.Condition()
_inside: list[int] = []
_forking: list[int] = []


class delays_forks(ContextDecorator):
    """Any number of threads may be inside. Each side announces itself before it looks for the other."""

    def __enter__(self) -> None:
        thread = threading.get_ident()
        _inside.append(thread)
        if _forking:
            with _changed:
                _inside.remove(thread)
                _changed.notify_all()
                _changed.wait_for(lambda: not _forking or thread in _inside or thread in _forking)
                _inside.append(thread)

    def __exit__(self, *_: object) -> None:
        _inside.remove(threading.get_ident())
        if _forking:
            with _changed:
                _changed.notify_all()


def _before() -> None:
    thread = threading.get_ident()
    with _changed:
        _forking.append(thread)
        _changed.wait_for(lambda: set(_inside) <= set(_forking), _PATIENCE_SECONDS)


def _in_parent() -> None:
    thread = threading.get_ident()
    with _changed:
        _forking[:] = [other for other in _forking if other != thread]
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _inside[:] = [thread for thread in _inside if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
