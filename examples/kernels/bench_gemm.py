"""Against cuBLAS, as PyTorch calls it. Run it with `dispatcher bench`."""

from collections.abc import Iterator
from functools import partial

import torch
from gemm import gemm

from dispatcher.bench.row import Ours, Peer, Row


def draw(n: int) -> dict[str, torch.Tensor]:
    return {name: torch.randn(n, n, dtype=torch.bfloat16) for name in "ab"}


def rows() -> Iterator[Row]:
    cublas = Peer("cuBLAS", lambda a, b: a @ b.T)
    for n in (4096, 8192):
        yield Row("bf16 product", f"{n}^3", Ours(gemm.config), partial(draw, n), [cublas], flops=2 * n**3)
