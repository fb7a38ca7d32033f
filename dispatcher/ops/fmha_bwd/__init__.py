"""Fused multi-head attention, backward. This package is the op's plugin."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.ops.fmha_bwd.op import FmhaBackwardOp
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["FmhaBackwardConfig"]


@hookimpl
def dispatcher_ops() -> Iterable[Op[Any, Any]]:
    return [FmhaBackwardOp()]


@hookimpl
def dispatcher_variants() -> Iterable[Variant[Any, Any]]:
    from dispatcher.ops.fmha_bwd.variants import VARIANTS

    return VARIANTS
