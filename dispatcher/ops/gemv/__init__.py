"""Quantized weights times any number of vectors."""

from __future__ import annotations

from typing import Any

from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.ops.gemv.gemm import HopperGemm, PortableGemm
from dispatcher.ops.gemv.integer_gemm import IntegerGemm
from dispatcher.ops.gemv.op import GemvOp
from dispatcher.ops.gemv.variants import DotGemv, MatrixGemv
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["GemvConfig"]


@hookimpl
def dispatcher_ops() -> list[Op[Any, Any]]:
    return [GemvOp()]


@hookimpl
def dispatcher_variants() -> list[Variant[Any, Any]]:
    return [MatrixGemv(), DotGemv(), PortableGemm(), HopperGemm(), IntegerGemm()]
