"""A layer norm, with a block for each row. It asks for `warpSize`, so it is right in a wave of any size."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ __forceinline__ float warp_sum(float v) {
#pragma unroll
  for (int mask = warpSize / 2; mask > 0; mask >>= 1) v += __shfl_xor_sync(0xffffffff, v, mask);
  return v;
}

__device__ float block_sum(float v) {
  __shared__ float partial[32];
  __shared__ float total;
  v = warp_sum(v);
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = v;
  __syncthreads();
  if (threadIdx.x < warpSize) {
    v = warp_sum(threadIdx.x < blockDim.x / warpSize ? partial[threadIdx.x] : 0.0f);
    if (threadIdx.x == 0) total = v;
  }
  __syncthreads();
  return total;
}

template <typename T>
__global__ void layernorm(const T *x, const T *gamma, const T *beta, float eps, T *y, int rows, int cols) {
  x += (size_t)blockIdx.x * cols;
  y += (size_t)blockIdx.x * cols;

  float sum = 0.0f;
  for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += (float)x[i];
  const float mean = block_sum(sum) / cols;

  float squares = 0.0f;
  for (int i = threadIdx.x; i < cols; i += blockDim.x) squares += ((float)x[i] - mean) * ((float)x[i] - mean);
  const float rstd = rsqrtf(block_sum(squares) / cols + eps);

  for (int i = threadIdx.x; i < cols; i += blockDim.x)
    y[i] = static_cast<T>(((float)x[i] - mean) * rstd * (float)gamma[i] + (float)beta[i]);
}
"""


@kernel(SOURCE, signature="(rows,cols),(cols),(cols),()->(rows,cols)", threads=256, grid=lambda rows: rows)
def layernorm(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, eps: float) -> np.ndarray:
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps) * gamma + beta
