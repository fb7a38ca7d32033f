"""What the ops' options share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dispatcher.plugin import Option, is_float


def wide_bf16(tensor: str) -> Option:
    """fp16 is the more precise, so only its range shows a backend that computes bf16 in it."""

    def enlarged(inputs: Mapping[str, Any]) -> dict[str, Any]:
        x = inputs[tensor]
        return {tensor: (x * 2.0**17).astype(x.dtype)} if is_float(x.dtype) else {}

    return Option("bf16 beyond fp16's range", {"data_type": "bf16"}, operands=enlarged)
