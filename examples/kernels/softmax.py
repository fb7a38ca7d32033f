"""A softmax, with a block for each row, and trees in shared memory for the maximum and the sum."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#include <cfloat>
#include <cmath>

__global__ void softmax(const float *input, float *output, int rows, int cols) {
  extern __shared__ float sdata[];
  const unsigned int tid = threadIdx.x;
  const float *x = input + blockIdx.x * cols;
  float *y = output + blockIdx.x * cols;

  float maxval = -FLT_MAX;
  for (int i = tid; i < cols; i += blockDim.x) maxval = fmaxf(maxval, x[i]);
  sdata[tid] = maxval;
  __syncthreads();
  for (unsigned int s = blockDim.x / 2; s > 0; s >>= 1) {
    if (tid < s) sdata[tid] = fmaxf(sdata[tid], sdata[tid + s]);
    __syncthreads();
  }
  maxval = sdata[0];
  __syncthreads();

  float sum = 0.0f;
  for (int i = tid; i < cols; i += blockDim.x) sum += expf(x[i] - maxval);
  sdata[tid] = sum;
  __syncthreads();
  for (unsigned int s = blockDim.x / 2; s > 0; s >>= 1) {
    if (tid < s) sdata[tid] += sdata[tid + s];
    __syncthreads();
  }

  for (int i = tid; i < cols; i += blockDim.x) y[i] = expf(x[i] - maxval) / sdata[0];
}
"""


@kernel(
    SOURCE, signature="(rows,cols)->(rows,cols)", threads=128, grid=lambda rows: rows, shared_bytes=4 * 128
)
def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
