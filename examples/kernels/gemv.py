"""An int8 matrix times an int8 vector by `__dp4a`, with 32 threads for each row, in a wave of any size."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#include <cstdint>

__global__ void gemv(const int8_t *__restrict__ W, const int8_t *__restrict__ x, int32_t *y, int M, int K) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= M) return;
  const int4 *w4 = reinterpret_cast<const int4 *>(W + (size_t)row * K);
  const int4 *x4 = reinterpret_cast<const int4 *>(x);

  int acc = 0;
  for (int k = threadIdx.x; k < K / 16; k += blockDim.x) {
    const int4 a = __ldg(&w4[k]), b = __ldg(&x4[k]);
    acc = __dp4a(a.x, b.x, acc);
    acc = __dp4a(a.y, b.y, acc);
    acc = __dp4a(a.z, b.z, acc);
    acc = __dp4a(a.w, b.w, acc);
  }
  for (int offset = 16; offset > 0; offset >>= 1) acc += __shfl_down_sync(0xffffffff, acc, offset, 32);
  if (threadIdx.x == 0) y[row] = acc;
}
"""


@kernel(
    SOURCE,
    signature="(m,k),(k)->(m)",
    threads=(32, 4),
    grid=lambda m: -(-m // 4),
    out_dtype=np.int32,
    sample_sizes={"k": 1040},
)
def gemv(weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    """K is a multiple of 16."""
    return weight @ x
