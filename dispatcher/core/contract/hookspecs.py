"""The three hooks of a plugin. Each is called once, when plugins are discovered."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pluggy

from dispatcher.core.contract.backend import Backend
from dispatcher.core.contract.op import Op, Variant

API_VERSION = 1
"""A plugin that sets its own `API_VERSION` to another number is not loaded."""

PROJECT = "dispatcher"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def dispatcher_backends() -> Iterable[Backend]:
    """The plugin's backends."""
    raise NotImplementedError


@hookspec
def dispatcher_ops() -> Iterable[Op[Any, Any]]:
    """The plugin's ops."""
    raise NotImplementedError


@hookspec
def dispatcher_variants() -> Iterable[Variant[Any, Any]]:
    """The plugin's variants, of its own ops or of any other."""
    raise NotImplementedError
