"""Decodes chosen rows of a quantized table."""

from __future__ import annotations

from typing import Any

from dispatcher.ops.dequantize.config import DequantizeConfig
from dispatcher.ops.dequantize.op import DequantizeOp
from dispatcher.ops.dequantize.variants import PortableDequantize
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["DequantizeConfig"]


@hookimpl
def dispatcher_ops() -> list[Op[Any, Any]]:
    return [DequantizeOp()]


@hookimpl
def dispatcher_variants() -> list[Variant[Any, Any]]:
    return [PortableDequantize()]
