"""The sizes of a lookup's sample inputs. Each length of block has its own range of `k`."""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.op import MAX_EXTENT
from dispatcher.ops.dequantize.config import DequantizeConfig
from dispatcher.plugin import Sizes, TensorSpec

_Extent: TypeAlias = Annotated[int, Field(ge=0, le=MAX_EXTENT)]


class DequantizeSizes(Sizes):
    n: _Extent = Field(default=37, ge=1)
    k: _Extent = Field(default=288, multiple_of=32)
    m: _Extent = 21
    """The count of indices."""
    index_type: Literal["int64", "int32"] = "int64"

    def outline(self, config: DequantizeConfig, rng: np.random.Generator) -> dict[str, Any]:
        row_bytes = FORMATS[config.weight_format].row_bytes(self.k)
        return {
            "weight": TensorSpec.dense("weight", (self.n, row_bytes), np.dtype(np.uint8)),
            "indices": TensorSpec.dense("indices", (self.m,), np.dtype(self.index_type)),
        }


class SuperblockSizes(DequantizeSizes):
    k: _Extent = Field(default=512, multiple_of=256)


def sizes_type(config: DequantizeConfig) -> type[DequantizeSizes]:
    return DequantizeSizes if FORMATS[config.weight_format].block_length == 32 else SuperblockSizes
