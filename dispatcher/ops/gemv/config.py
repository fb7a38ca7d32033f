"""What stays the same between the calls of one GEMV."""

from __future__ import annotations

from typing import Literal

from dispatcher.ops.common.quantized.formats import GgufFormat
from dispatcher.ops.common.quantized.op import QuantizedConfig


class GemvConfig(QuantizedConfig):
    """Quantized weights times any number of vectors: `y[m, n] = sum(weight[n, k] * x[m, k] for k)`."""

    op: Literal["gemv"] = "gemv"
    weight_format: Literal["int8", GgufFormat] = "int8"
    """int8 or uint8 with scales and zero points, or the bytes of a GGUF tensor of that type."""
    data_type: Literal["fp16", "bf16", "fp32"] = "fp16"
    """Of the output, and of a floating-point x."""
