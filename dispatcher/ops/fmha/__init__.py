"""Fused multi-head attention, forward. This package is the op's plugin."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.op import FmhaOp
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["FmhaKernelConfig", "FmhaProblem"]


@hookimpl
def dispatcher_ops() -> Iterable[Op[Any, Any]]:
    return [FmhaOp()]


@hookimpl
def dispatcher_variants() -> Iterable[Variant[Any, Any]]:
    from dispatcher.ops.fmha.variants import VARIANTS

    return VARIANTS
