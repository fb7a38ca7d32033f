"""A sum by shuffles. It takes a warp to be 32 lanes, which the emulator reports for a wave of 64."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#define FULL_MASK 0xffffffff

__inline__ __device__ float warpReduceSum(float val) {
  for (int offset = 16; offset > 0; offset /= 2)
    val += __shfl_down_sync(FULL_MASK, val, offset);
  return val;
}

__inline__ __device__ float blockReduceSum(float val) {
  static __shared__ float partial[32];
  int lane = threadIdx.x % warpSize;
  int wid = threadIdx.x / warpSize;

  val = warpReduceSum(val);
  if (lane == 0) partial[wid] = val;
  __syncthreads();

  val = (threadIdx.x < blockDim.x / warpSize) ? partial[lane] : 0;
  if (wid == 0) val = warpReduceSum(val);
  return val;
}

__global__ void reduction(float *in, float *out, int n) {
  float sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) sum += in[i];
  sum = blockReduceSum(sum);
  if (threadIdx.x == 0) atomicAdd(out, sum);
}
"""


@kernel(SOURCE, signature="(n)->()", threads=256, grid=lambda n: min(-(-n // 1024), 1024), zero_outputs=True)
def reduction(x: np.ndarray) -> np.ndarray:
    return x.sum()
