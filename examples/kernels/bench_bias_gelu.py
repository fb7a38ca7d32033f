"""Against Triton, with the same formula and four launch shapes. Run it with `dispatcher bench`."""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from bias_gelu import bias_gelu

from dispatcher.bench.row import Ours, Peer, Row


@triton.jit
def triton_kernel(x, bias, out, n, block: tl.constexpr):  # noqa: ANN001, ANN201
    parts = tl.cdiv(n, block)
    columns = tl.program_id(0) % parts * block + tl.arange(0, block)
    places = (tl.program_id(0) // parts).to(tl.int64) * n + columns
    y = tl.load(x + places, columns < n).to(tl.float32) + tl.load(bias + columns, columns < n).to(tl.float32)
    tl.store(out + places, y * tl.sigmoid(1.5957691216 * y * (1 + 0.044715 * y * y)), columns < n)


def by_triton(block: int, warps: int, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    out, (m, n) = torch.empty_like(x), x.shape
    triton_kernel[m * triton.cdiv(n, block),](x, bias, out, n, block, num_warps=warps)
    return out


def draw(m: int, n: int) -> dict[str, torch.Tensor]:
    return {"x": torch.randn(m, n, dtype=torch.bfloat16), "bias": torch.randn(n, dtype=torch.bfloat16)}


def rows() -> Iterator[Row]:
    shapes = ((1024, 4), (2048, 4), (2048, 8), (4096, 8))
    peers = [Peer(f"Triton {block}/{warps}", partial(by_triton, block, warps)) for block, warps in shapes]
    for m, n in ((512, 3072), (4096, 4096), (2048, 14336)):
        ours, inputs = Ours(bias_gelu.config), partial(draw, m, n)
        yield Row("bias and GELU", f"{m} x {n}", ours, inputs, peers, bytes=4 * m * n)
