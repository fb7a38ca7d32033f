"""What stays the same between the lookups in one table."""

from __future__ import annotations

from typing import Literal

from dispatcher.ops.common.quantized.formats import GgufFormat
from dispatcher.ops.common.quantized.op import QuantizedConfig


class DequantizeConfig(QuantizedConfig):
    """Rows of a quantized table as floats: `rows[..., k] = weight[indices[...], k]`."""

    op: Literal["dequantize"] = "dequantize"
    weight_format: GgufFormat = "q4_0"
    """The table is the bytes of a GGUF tensor of that type."""
    data_type: Literal["fp16", "bf16", "fp32"] = "fp16"
    """Of the output."""
