"""a @ b.T on the matrix units: wgmma and TMA on Hopper, and mma, MFMA or WMMA elsewhere."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#include "tile/tile.h"
using kd::bf16;

constexpr int kM = 128, kN = 256, kK = kSharedBytes > 128 * 1024 ? 64 : 32;

__global__ void gemm(kd::InputMatrix<bf16> a, kd::InputMatrix<bf16> b, kd::OutputMatrix<bf16> c) {
  // The blocks go column by column through bands of 16 tiles' height, so that they share the L2 cache.
  const int down = kd::ceil_div(c.rows, kM), in_band = 16 * kd::ceil_div(c.columns, kN);
  const int top = blockIdx.x / in_band * 16, height = min(down - top, 16), at = blockIdx.x % in_band;
  const int i = top + at % height, j = at / height;

  kd::BlockSums<kM, kN> sums;
  kd::pipeline(
      kd::ceil_div(a.columns, kK),
      [&](int step, auto left, auto right) { kd::multiply_add(sums, left, kd::transposed(right)); },
      [&](int step) { return a.tile<kM, kK>(i, step); },
      [&](int step) { return b.tile<kN, kK>(j, step); });
  c.store(sums, i, j);
}
"""


def bound(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """That of float32 sums. An estimated one would take four more products on the CPU."""
    return np.outer((a.shape[1] + 8) * 2.0**-24 * np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


@kernel(
    SOURCE,
    signature="(m,k),(n,k)->(m,n)",
    arguments=("a", "b", "out"),
    tiled=("a", "b", "out"),
    threads=256,
    grid=lambda m, n: -(-m // 128) * -(-n // 256),
    bound=bound,
    flops=lambda m, n, k: 2 * m * n * k,
)
def gemm(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b.T
