"""The dispatchers of drop-ins, whose callers set nothing up."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from dispatcher import Dispatcher
from dispatcher.core.plugins.targets import expect_target
from dispatcher.support.forks import delays_forks


@lru_cache(maxsize=256)
@delays_forks()
def shared_dispatcher(config_type: Any, target: str, **fields: Any) -> Dispatcher:
    """Layers share one, so that a new shape is planned once. `target` is from `target_of`."""
    chosen = expect_target(target, "DISPATCHER_TARGET") if target else None
    return Dispatcher(config_type(**fields), chosen, None)
