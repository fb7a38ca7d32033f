"""Shows every dispatcher's calls to whoever watches.

The methods are wrapped only for that time, so the hot path has no test for it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from dispatcher.core.call.dispatcher import Dispatcher
from dispatcher.core.call.request import Request
from dispatcher.core.contract.op import Variant
from dispatcher.errors import InputError
from dispatcher.support.forks import delays_forks

Watcher: TypeAlias = Callable[[Request, str | Variant[Any, Any] | None], None]
"""Gets a call before it runs, and the variant that it is forced to."""

_METHODS = {name: vars(Dispatcher)[name] for name in ("__call__", "run")}
_watchers: list[Watcher] = []
_lock = threading.Lock()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """For the calls of every thread."""
    _change(lambda: _watchers.append(watcher))
    try:
        yield
    finally:
        _change(lambda: _watchers.remove(watcher))


def _change(change: Callable[[], None]) -> None:
    with _lock:
        change()
        for name, method in _METHODS.items():
            setattr(Dispatcher, name, _watched(method) if _watchers else method)


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Dispatcher, /, *tensors: Any, **keywords: Any) -> Any:
        _show(self, tensors, keywords)
        return method(self, *tensors, **keywords)

    return call


@delays_forks()
def _show(dispatcher: Dispatcher, tensors: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    operands = {name: value for name, value in keywords.items() if name not in ("out", "check", "seed")}
    try:
        request = dispatcher._request(tensors, operands, keywords.get("out"))
        request.home()
    except InputError:
        return  # The call itself raises it.
    for watcher in tuple(_watchers):
        watcher(request, dispatcher._router.asked)
