"""A histogram of bytes. Each block counts in shared memory, and adds its counts to the total."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#define NUM_BINS 256

extern "C" __global__ void histogram(const unsigned char *buffer, long size, unsigned int *histo) {
  __shared__ unsigned int local[NUM_BINS];
  for (int bin = threadIdx.x; bin < NUM_BINS; bin += blockDim.x) local[bin] = 0;
  __syncthreads();

  int stride = blockDim.x * gridDim.x;
  for (long i = threadIdx.x + blockIdx.x * blockDim.x; i < size; i += stride) atomicAdd(&local[buffer[i]], 1);
  __syncthreads();

  for (int bin = threadIdx.x; bin < NUM_BINS; bin += blockDim.x) atomicAdd(&histo[bin], local[bin]);
}
"""


@kernel(
    SOURCE,
    signature="(n)->(256)",
    arguments=("data", "n", "out"),
    threads=128,
    grid=lambda n: min(-(-n // 2048), 1024),
    out_dtype=np.uint32,
    zero_outputs=True,
)
def histogram(data: np.ndarray) -> np.ndarray:
    return np.bincount(data, minlength=256)
