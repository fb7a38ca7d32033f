"""Rotary position embedding of adjacent pairs, with a block for each token and a thread for each head."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#include <cuda_fp16.h>
#include <math.h>

__global__ void rope(const half *x, const int *positions, half *out, int tokens, int heads, int head_dim) {
  const int token = blockIdx.x, head = threadIdx.x;
  const half2 *src = reinterpret_cast<const half2 *>(x + (token * heads + head) * head_dim);
  half2 *dst = reinterpret_cast<half2 *>(out + (token * heads + head) * head_dim);

  for (int i = 0; i < head_dim / 2; i++) {
    float freq = 1.0f / powf(10000.0f, 2.0f * i / head_dim);
    float s, c;
    sincosf(positions[token] * freq, &s, &c);
    float2 v = __half22float2(src[i]);
    dst[i] = __floats2half2_rn(v.x * c - v.y * s, v.x * s + v.y * c);
  }
}
"""


@kernel(
    SOURCE,
    signature="(tokens,heads,dim),(tokens)->(tokens,heads,dim)",
    threads=lambda heads: heads,
    grid=lambda tokens: tokens,
    sample_inputs=lambda rng, tokens, heads, dim: (
        rng.standard_normal((tokens, heads, dim)).astype(np.float16),
        rng.integers(0, 8192, tokens, np.int32),
    ),
)
def rope(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    angles = positions[:, None, None] * 10000.0 ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
    return (x.view(np.complex128) * np.exp(1j * angles)).view(np.float64)
