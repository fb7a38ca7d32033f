"""The sizes of GEMV's sample inputs. Each length of block has its own range of `k`."""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.op import MAX_EXTENT
from dispatcher.ops.gemv.config import GemvConfig
from dispatcher.plugin import DATA_TYPES, Sizes, TensorSpec

_Extent: TypeAlias = Annotated[int, Field(ge=0, le=MAX_EXTENT)]


class GemvSizes(Sizes):
    n: _Extent = 37
    k: _Extent = Field(default=576, multiple_of=32)
    m: _Extent | None = None
    """For an x of [m, k] in place of [k]."""

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.k,) if self.m is None else (self.m, self.k)

    def outline(self, config: GemvConfig, rng: np.random.Generator) -> dict[str, Any]:
        row_bytes = FORMATS[config.weight_format].row_bytes(self.k)
        return {
            "weight": TensorSpec.dense("weight", (self.n, row_bytes), np.dtype(np.uint8)),
            "x": TensorSpec.dense("x", self.x_shape, DATA_TYPES[config.data_type]),
        }


class SuperblockSizes(GemvSizes):
    k: _Extent = Field(default=768, multiple_of=256)


class Int8Sizes(GemvSizes):
    k: _Extent = 576
    x_type: Literal["int8", "uint8", "float"] = "int8"
    weight_type: Literal["int8", "uint8"] = "int8"

    def outline(self, config: GemvConfig, rng: np.random.Generator) -> dict[str, Any]:
        per_row = {"weight_scale": DATA_TYPES["fp32"], "weight_zero_point": np.dtype(np.int32)}
        affine = {name: TensorSpec.dense(name, (self.n,), dtype) for name, dtype in per_row.items()}
        return super().outline(config, rng) | affine


def sizes_type(config: GemvConfig) -> type[GemvSizes]:
    by_block_length = {1: Int8Sizes, 32: GemvSizes, 256: SuperblockSizes}
    return by_block_length[FORMATS[config.weight_format].block_length]
