"""Blelloch's exclusive scan of each row, up a tree and down again, in dynamic shared memory."""

import numpy as np

from dispatcher import kernel

SOURCE = """
template <typename T>
__global__ void scan(const T *in, T *out, int n) {
  extern __shared__ unsigned char raw[];
  T *temp = reinterpret_cast<T *>(raw);
  const int tid = threadIdx.x, size = 2 * blockDim.x;
  in += blockIdx.x * n;
  out += blockIdx.x * n;

  for (int i = tid; i < size; i += blockDim.x) temp[i] = i < n ? in[i] : T(0);

  for (int stride = 1; stride < size; stride <<= 1) {
    __syncthreads();
    int right = 2 * stride * (tid + 1) - 1;
    if (right < size) temp[right] += temp[right - stride];
  }
  if (tid == 0) temp[size - 1] = 0;
  for (int stride = size >> 1; stride > 0; stride >>= 1) {
    __syncthreads();
    int right = 2 * stride * (tid + 1) - 1;
    if (right < size) {
      T left = temp[right - stride];
      temp[right - stride] = temp[right];
      temp[right] += left;
    }
  }
  __syncthreads();

  for (int i = tid; i < n; i += blockDim.x) out[i] = temp[i];
}
"""


def padded(n: int) -> int:
    return max(1 << (n - 1).bit_length(), 2)


@kernel(
    SOURCE,
    signature="(rows,n)->(rows,n)",
    arguments=("x", "out", "n"),
    threads=lambda n: padded(n) // 2,
    grid=lambda rows: rows,
    shared_bytes=lambda n: 8 * padded(n),
)
def scan(x: np.ndarray) -> np.ndarray:
    return np.cumsum(np.pad(x, ((0, 0), (1, 0))), axis=1)[:, :-1]
