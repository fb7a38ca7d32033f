"""What the ops that take a quantized `weight` share: its checks, and its packing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.quantized import packing
from dispatcher.ops.common.quantized.formats import FORMATS, INT8, Format
from dispatcher.ops.common.quantized.packing import Packing
from dispatcher.plugin import Architecture, Array, Op, OpConfig, Plan, PlanBuilder, TensorSpec, expect_tensor

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
MAX_EXTENT = 2**30


class QuantizedConfig(OpConfig):
    """Each op narrows `weight_format` to its own choices."""

    weight_format: str


ConfigT = TypeVar("ConfigT", bound=QuantizedConfig)
ProblemT = TypeVar("ProblemT")


def weight_sizes(format: Format, arguments: Mapping[str, Any]) -> tuple[int, int]:
    """N and K of a valid `weight`, raw or packed."""
    weight = arguments["weight"]
    dtypes, axis = (BYTES, "K") if format is INT8 else (BYTES[1:], "bytes")
    if isinstance(weight, TensorSpec) and weight.packing is not None:
        sizes = Packing.of(weight.packing, format)
        expect_tensor(arguments, "weight", dtypes, sizes.shape)
    else:
        shape = expect_tensor(arguments, "weight", dtypes, ("N", axis)).shape
        if shape[1] % format.block_bytes:
            raise InputError(
                f"weight has {shape[1]} bytes in a row; expected a multiple of {format.block_bytes}, "
                f"the bytes of one {format.name} block of {format.block_length} weights"
            )
        sizes = Packing.of_raw(shape, format)
    for name, extent in (("N", sizes.rows), ("K", sizes.length)):
        if extent > MAX_EXTENT:
            raise InputError(f"{name} is {extent}; expected at most {MAX_EXTENT}")
    return sizes.rows, sizes.length


class QuantizedOp(Op[ConfigT, ProblemT]):
    def pack(self, config: ConfigT, weight: Array, arch: Architecture) -> tuple[Array, Hashable]:
        format = FORMATS[config.weight_format]
        weight_sizes(format, {"weight": TensorSpec.dense("weight", weight.shape, weight.dtype)})
        return packing.pack(weight, format)

    def plan_packing(
        self, config: ConfigT, weight: TensorSpec, arch: Architecture
    ) -> tuple[Plan, TensorSpec]:
        format, builder = FORMATS[config.weight_format], PlanBuilder()
        sizes = Packing(format, *weight_sizes(format, {"weight": weight}))
        packed = replace(TensorSpec.dense("packed", sizes.shape, weight.dtype), packing=str(sizes))
        if format is INT8:
            builder.copy(weight, packed.narrow(1, 0, sizes.length))
            builder.fill(packed.narrow(1, sizes.length, packed.shape[1] - sizes.length), 0)
        else:
            packing.add_packing(builder, weight, format, packed)
        return builder.build(), packed

    def unpack(self, config: ConfigT, packed: Array, tag: Any) -> Array:
        return packing.unpack(packed, Packing.of(tag, FORMATS[config.weight_format]))
