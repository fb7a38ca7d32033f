"""What is compiled into a forward kernel."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import model_validator

from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.kv_scales import KvDataType, check_kv_data_type
from dispatcher.plugin import DATA_TYPES, DType


class FmhaKernelConfig(AttentionConfig):
    """Attention: `softmax(scale * Q K^T) V`, with the options that change the kernel."""

    op: Literal["fmha"] = "fmha"
    kv_data_type: KvDataType | None = None
    """`"fp8"` takes K and V as `float8_e4m3fn`, with `k_scale` and `v_scale`. None is `data_type`."""

    @property
    def kv_dtype(self) -> DType:
        return DATA_TYPES[self.kv_data_type or self.data_type]

    @model_validator(mode="after")
    def _check_kv_data_type(self) -> Self:
        check_kv_data_type(self.data_type, self.kv_data_type)
        return self
