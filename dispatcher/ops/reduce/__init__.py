"""Reductions and normalisations of rows, written as Python functions."""

from __future__ import annotations

from typing import Any

from dispatcher.ops.reduce.config import ReduceConfig
from dispatcher.ops.reduce.op import ReduceOp
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["ReduceConfig"]


@hookimpl
def dispatcher_ops() -> list[Op[Any, Any]]:
    return [ReduceOp()]


@hookimpl
def dispatcher_variants() -> list[Variant[Any, Any]]:
    return [PortableReduce()]
