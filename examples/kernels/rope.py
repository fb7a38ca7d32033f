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


def angle_error(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A float32 angle is off by a few roundings of its own size, which no rounding of `x` shows."""
    radius = np.hypot(x[..., ::2], x[..., 1::2]).repeat(2, axis=-1)
    return radius * (positions[:, None, None] + 1) * 2.0**-21


@kernel(
    SOURCE,
    signature="(tokens,heads,dim),(tokens)->(tokens,heads,dim)",
    threads=lambda heads: heads,
    grid=lambda tokens: tokens,
    bound=angle_error,
)
def rope(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    angles = positions[:, None, None] * 10000.0 ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
    return (x.view(np.complex128) * np.exp(1j * angles)).view(np.float64)


def inputs(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return rng.standard_normal((5, 12, 64)).astype(np.float16), rng.integers(0, 2048, 5, np.int32)


if __name__ == "__main__":
    print(rope.run(*inputs(np.random.default_rng(0))).check)
