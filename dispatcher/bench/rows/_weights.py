"""Random quantized weights, made on PyTorch's default device."""

from __future__ import annotations

import torch

from dispatcher.ops.common.quantized.formats import FORMATS


def random_weight(name: str, shape: tuple[int, int], scale: float = 1e-3) -> torch.Tensor:
    """The bytes of a GGUF tensor, whose float16 numbers are of that size."""
    format, (n, k) = FORMATS[name], shape
    blocks = torch.randint(0, 256, (n * k // format.block_length, format.block_bytes), dtype=torch.uint8)
    for at in format.halves:
        blocks[:, at : at + 2] = (torch.randn(len(blocks), 1) * scale).half().view(torch.uint8)
    if not format.halves:
        blocks[:, 0] = 116 + blocks[:, 0] % 4
    return blocks.reshape(n, -1)
