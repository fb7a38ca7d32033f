"""A matrix product, a tile of each factor at a time."""

import numpy as np

from dispatcher import kernel

SOURCE = """
__global__ void matmul(const float *__restrict__ A, const float *__restrict__ B, float *__restrict__ C,
                       int M, int K, int N) {
  __shared__ float As[TILE][TILE], Bs[TILE][TILE];
  int tx = threadIdx.x, ty = threadIdx.y;
  int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;

  float acc = 0.0f;
  for (int t = 0; t < (K + TILE - 1) / TILE; ++t) {
    As[ty][tx] = (row < M && t * TILE + tx < K) ? A[row * K + t * TILE + tx] : 0.0f;
    Bs[ty][tx] = (col < N && t * TILE + ty < K) ? B[(t * TILE + ty) * N + col] : 0.0f;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < TILE; ++k) acc += As[ty][k] * Bs[k][tx];
    __syncthreads();
  }
  if (row < M && col < N) C[row * N + col] = acc;
}
"""
TILE = 16


@kernel(
    SOURCE,
    signature="(m,k),(k,n)->(m,n)",
    threads=(TILE, TILE),
    grid=lambda m, n: (-(-n // TILE), -(-m // TILE)),
    constants={"TILE": TILE},
)
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b
