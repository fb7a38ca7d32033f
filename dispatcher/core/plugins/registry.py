"""Finds the plugins. One that is broken is recorded with its cause, and the others work."""

from __future__ import annotations

import inspect
import itertools
import os
import threading
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from dispatcher.core.contract import hookspecs
from dispatcher.core.contract.backend import Backend
from dispatcher.core.contract.op import Op, Variant
from dispatcher.errors import DispatcherError, InputError
from dispatcher.support.forks import delays_forks
from dispatcher.support.spelling import nearest

_HOOKS: dict[str, type] = {
    "dispatcher_backends": Backend,
    "dispatcher_ops": Op,
    "dispatcher_variants": Variant,
}


@dataclass(frozen=True)
class PluginFailure:
    plugin: str
    cause: str


class Registry:
    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.ops: dict[str, Op[Any, Any]] = {}
        self.failures: list[PluginFailure] = []
        self.registered: list[object] = []
        """The plugins from `register_plugin`, which another process would not find by itself."""
        self._plugins: dict[str, object] = {}
        self._variants: dict[str, Variant[Any, Any]] = {}
        self._tables: dict[str, Any] = {"backend": self.backends, "op": self.ops, "variant": self._variants}
        self._providers: dict[str, str] = {}
        self._contested: dict[str, str] = {}

    def ranked_backends(self) -> list[str]:
        """The backends' names, from the highest priority down; equal ones go by name."""
        return sorted(self.backends, key=lambda name: (-self.backends[name].priority, name))

    def backend(self, name: str) -> Backend:
        self._require("backend", name, self.backends)
        return self.backends[name]

    def op(self, name: str) -> Op[Any, Any]:
        self._require("op", name, self.ops)
        return self.ops[name]

    def variants(self, op: str) -> list[Variant[Any, Any]]:
        """The op's variants, by name."""
        for label, cause in self._contested.items():
            if label.startswith(f"variant {op}/"):
                raise DispatcherError(cause)
        return sorted((v for v in self._variants.values() if v.op == op), key=lambda variant: variant.name)

    def failure_note(self) -> str:
        """Ends a message about an unknown name, which a broken plugin might have offered."""
        return "".join(f". The plugin {f.plugin!r} failed: {f.cause}" for f in self.failures)

    def discover(self) -> None:
        points = sorted(entry_points(group=hookspecs.PROJECT), key=lambda point: (point.name, point.value))
        for point in points:
            try:
                self.add(point.name, point.load(), contest=True)
            except (Exception, SystemExit) as error:
                self.failures.append(PluginFailure(point.name, _cause(error)))

    def add(self, name: str, plugin: object, contest: bool = False) -> None:
        """Takes all that the plugin offers, or raises and takes nothing.

        With `contest`, a name that is offered twice serves neither, so that load order decides nothing.
        """
        wanted = getattr(plugin, "API_VERSION", hookspecs.API_VERSION)
        if wanted != hookspecs.API_VERSION:
            raise DispatcherError(f"it wants API_VERSION {wanted!r}, and this is {hookspecs.API_VERSION}")
        twins = [id(known) for known in self.registered if _origin(known) == _origin(plugin)]
        for other, known in self._plugins.items():
            if known is plugin and id(known) not in twins:
                raise DispatcherError(f"it is already registered, as {other!r}")
        offers = _offers(plugin)
        rivals = {name, *map(self._providers.get, offers)}
        replaced = [other for other, known in self._plugins.items() if id(known) in twins and other in rivals]
        clashes = {
            label: f"the plugins {self._providers[label]!r} and {name!r} both offer the {label}"
            for label in offers
            if label in self._providers and self._providers[label] not in replaced
        }
        if contest:
            self._contested |= clashes
        if clashes:
            raise DispatcherError("; ".join(clashes.values()))
        if name in self._plugins and name not in replaced:
            raise DispatcherError(f"a plugin named {name!r} is already registered")
        for other in replaced:
            self._remove(other)
        self._plugins[name] = plugin
        for label, offer in offers.items():
            kind, _, offered = label.partition(" ")
            self._providers[label], self._tables[kind][offered] = name, offer

    def _remove(self, name: str) -> None:
        plugin = self._plugins.pop(name)
        self.registered = [each for each in self.registered if each is not plugin]
        for label in [label for label, provider in self._providers.items() if provider == name]:
            kind, _, offered = label.partition(" ")
            del self._providers[label], self._tables[kind][offered]

    def _require(self, kind: str, name: str, known: dict[str, Any]) -> None:
        if f"{kind} {name}" in self._contested:
            raise DispatcherError(self._contested[f"{kind} {name}"])
        if name not in known:
            raise InputError(f"unknown {kind} {name!r}{nearest(name, known)}{self.failure_note()}")


def _offers(plugin: object) -> dict[str, Any]:
    """What its hooks give, by label. A manager of its own keeps one plugin's faults from the others."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    hooked = {caller.name: caller for caller in manager.get_hookcallers(plugin) or ()}
    for name in hooked.keys() - _HOOKS:
        raise DispatcherError(f"it has an unknown hook {name!r}{nearest(name, _HOOKS)}")
    for name in _HOOKS.keys() - hooked:
        if callable(getattr(plugin, name, None)):
            raise DispatcherError(f"its {name} lacks the @hookimpl decorator")
    if not hooked:
        raise DispatcherError(f"it has no hook; expected a @hookimpl among {', '.join(_HOOKS)}")
    offers = {}
    for hook, caller in hooked.items():
        base = _HOOKS[hook]
        if not (answers := caller()):
            raise DispatcherError(f"its {hook} gave None; expected a list")
        for offer in itertools.chain(*answers):
            if not isinstance(offer, base):
                raise DispatcherError(f"its {hook} gave {offer!r}; expected {base.__name__} instances")
            label = _label(offer)
            if label in offers:
                raise DispatcherError(f"it offers the {label} twice")
            offers[label] = offer
    return offers


def _origin(plugin: object) -> tuple[str, str]:
    """Where its code is written."""
    if inspect.ismodule(plugin):
        return plugin.__name__, ""
    kind = plugin if isinstance(plugin, type) else type(plugin)
    return kind.__module__, kind.__qualname__


def _label(offer: Any) -> str:
    if isinstance(offer, Variant):
        return f"variant {offer.op}/{offer.name}"
    return f"{'backend' if isinstance(offer, Backend) else 'op'} {offer.name}"


def _cause(error: BaseException) -> str:
    return str(error) if type(error) is DispatcherError else f"{type(error).__name__}: {error}"


_lock = threading.RLock()
_registry: Registry | None = None
_discovered = False


def registry() -> Registry:
    """The plugins of this process, discovered on first need."""
    global _registry, _discovered
    if _discovered and _registry is not None:
        return _registry
    with delays_forks(), _lock:
        if _registry is None:
            _registry = Registry()  # Set first: a plugin may ask for it while it is being imported.
            try:
                _registry.discover()
            except BaseException:
                _registry = None
                raise
            _discovered = True
        return _registry


def _after_fork() -> None:
    """For a discovery that took longer than a fork waits."""
    global _lock, _registry
    if _lock.acquire(blocking=False):
        _lock.release()
    else:
        _lock, _registry = threading.RLock(), _registry if _discovered else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def register_plugin(plugin: object, name: str | None = None) -> None:
    """Adds a module or an object with `@hookimpl` functions, with no install.

    Raises `DispatcherError`, and adds nothing, if the plugin is broken or offers a name that is taken. But it
    replaces an earlier one of the same module or class, so a notebook's cell can be run twice.
    """
    name = name or (
        plugin.__name__ if inspect.ismodule(plugin) else f"{type(plugin).__name__}@{id(plugin):x}"
    )
    with delays_forks(), _lock:
        try:
            registry().add(name, plugin)
        except Exception as error:
            raise DispatcherError(f"cannot register the plugin {name!r}: {_cause(error)}") from error
        registry().registered.append(plugin)
