"""Reductions and normalisations of rows, written as Python functions."""

from __future__ import annotations

from typing import Any

from dispatcher.ops.reduce.backward.config import ReduceBackwardConfig
from dispatcher.ops.reduce.backward.op import ReduceBackwardOp
from dispatcher.ops.reduce.backward.variants import PortableReduceBackward
from dispatcher.ops.reduce.config import ReduceConfig
from dispatcher.ops.reduce.op import ReduceOp
from dispatcher.ops.reduce.variants import PortableReduce
from dispatcher.plugin import Op, Variant, hookimpl

__all__ = ["ReduceBackwardConfig", "ReduceConfig"]


@hookimpl
def dispatcher_ops() -> list[Op[Any, Any]]:
    return [ReduceOp(), ReduceBackwardOp()]


@hookimpl
def dispatcher_variants() -> list[Variant[Any, Any]]:
    return [PortableReduce(), PortableReduceBackward()]
