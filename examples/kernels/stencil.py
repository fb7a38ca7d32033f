"""A step of heat diffusion in three dimensions. A block loads a cube with its halo."""

import numpy as np

from dispatcher import kernel

SOURCE = """
#define IN_TILE 8
#define OUT_TILE (IN_TILE - 2)

__global__ void __launch_bounds__(512)
stencil(float rate, const float *in, float *out, int nz, int ny, int nx) {
  __shared__ float cube[IN_TILE][IN_TILE][IN_TILE];
  const int tx = threadIdx.x, ty = threadIdx.y, tz = threadIdx.z;
  const int x = blockIdx.x * OUT_TILE + tx - 1;
  const int y = blockIdx.y * OUT_TILE + ty - 1;
  const int z = blockIdx.z * OUT_TILE + tz - 1;

  const bool inside = x >= 0 && x < nx && y >= 0 && y < ny && z >= 0 && z < nz;
  const size_t index = ((size_t)z * ny + y) * nx + x;
  cube[tz][ty][tx] = inside ? in[index] : 0.0f;
  __syncthreads();

  if (inside && min(tx, min(ty, tz)) >= 1 && max(tx, max(ty, tz)) <= OUT_TILE) {
    float around = cube[tz][ty][tx - 1] + cube[tz][ty][tx + 1] + cube[tz][ty - 1][tx] + cube[tz][ty + 1][tx] +
                   cube[tz - 1][ty][tx] + cube[tz + 1][ty][tx];
    out[index] = cube[tz][ty][tx] + rate * (around - 6.0f * cube[tz][ty][tx]);
  }
}
"""


@kernel(
    SOURCE,
    signature="(),(nz,ny,nx)->(nz,ny,nx)",
    threads=(8, 8, 8),
    grid=lambda nx, ny, nz: (-(-nx // 6), -(-ny // 6), -(-nz // 6)),
)
def stencil(rate: float, u: np.ndarray) -> np.ndarray:
    around = sum(np.roll(np.pad(u, 1), step, axis) for axis in range(3) for step in (-1, 1))
    return u + rate * (around[1:-1, 1:-1, 1:-1] - 6 * u)
