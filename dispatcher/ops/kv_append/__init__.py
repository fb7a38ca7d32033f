"""RoPE of the new Q and K, and the append of K and V to their cache."""

from __future__ import annotations

from typing import Any

from dispatcher.ops.kv_append.config import KvAppendConfig
from dispatcher.ops.kv_append.op import KvAppendOp
from dispatcher.ops.kv_append.variants import PortableAppend
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["KvAppendConfig"]


@hookimpl
def dispatcher_ops() -> list[Op[Any, Any]]:
    return [KvAppendOp()]


@hookimpl
def dispatcher_variants() -> list[Variant[Any, Any]]:
    return [PortableAppend()]
