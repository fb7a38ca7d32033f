"""Rotary position embedding (RoPE) of Q and K."""

from __future__ import annotations

from typing import Any

from dispatcher.ops.rope.config import RopeConfig
from dispatcher.ops.rope.op import RopeOp
from dispatcher.ops.rope.variants import PortableRope
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["RopeConfig"]


@hookimpl
def dispatcher_ops() -> list[Op[Any, Any]]:
    return [RopeOp()]


@hookimpl
def dispatcher_variants() -> list[Variant[Any, Any]]:
    return [PortableRope()]
