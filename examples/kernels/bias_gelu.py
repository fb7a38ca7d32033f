"""Adds a bias and applies GELU, in its tanh form, to bfloat16. A thread takes 16 bytes at a time."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#include <cuda_bf16.h>

struct alignas(16) Eight {
  __nv_bfloat16 at[8];
};

__device__ __nv_bfloat16 gelu(float x, float bias) {
  x += bias;
  return __fdividef(x, 1.0f + __expf(-1.5957691216f * x * (1.0f + 0.044715f * x * x)));
}

__global__ void bias_gelu(const __nv_bfloat16 *x, const __nv_bfloat16 *bias, __nv_bfloat16 *out, int n) {
  const unsigned parts = (n + 8 * blockDim.x - 1) / (8 * blockDim.x), row = blockIdx.x / parts;
  const int first = 8 * (blockIdx.x % parts * blockDim.x + threadIdx.x);
  x += (size_t)row * n;
  out += (size_t)row * n;
  if (n % 8) {
    for (int i = first; i < min(first + 8, n); ++i) out[i] = gelu(x[i], bias[i]);
  } else if (first < n) {
    Eight values = *reinterpret_cast<const Eight *>(x + first);
    const Eight biases = *reinterpret_cast<const Eight *>(bias + first);
    for (int i = 0; i < 8; ++i) values.at[i] = gelu(values.at[i], biases.at[i]);
    *reinterpret_cast<Eight *>(out + first) = values;
  }
}
"""


@kernel(
    SOURCE,
    signature="(m,n),(n)->(m,n)",
    arguments=("x", "bias", "out", "n"),
    threads=128,
    grid=lambda m, n: m * -(-n // 1024),
)
def bias_gelu(x: np.ndarray, bias: np.ndarray) -> np.ndarray:
    y = x + bias
    return 0.5 * y * (1 + np.tanh(np.sqrt(2 / np.pi) * y * (1 + 0.044715 * y * y)))
