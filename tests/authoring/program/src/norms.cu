/* A whole program, as people write them: host code, several kernels, and headers of its own.
#include "commented_out.h"
*/
#include "cuda_runtime.h"
#include "device_launch_parameters.h"
#include <cooperative_groups.h>
#include <stdio.h>
#include <random>
#include <vector>
#ifdef _WIN32
#include "windows_only.h"
#endif
#include "../common/util.cuh"

using namespace std;
using namespace std::chrono;
using std::cout, std::endl;
namespace cg = cooperative_groups;

#define N (1 << 20)
const int kLimit = 1 << 3, kFloor = 8 >> 3;
const std::string kTitle = "norms {";
static mt19937 generator(42);
vector<float> x(N);  // The kernel has an x and a sum of its own.
float sum(const vector<float>& values);

namespace demo {

template <int BLOCK>
__global__ void __launch_bounds__(BLOCK) squares(const real* x, real* partial, int n);

template <class T>
struct Clamp {
  Range range;
  __device__ T operator()(T v) const;
};

template <class T>
__device__ T Clamp<T>::operator()(T v) const {
  return min(max(v, range.low), range.high);
}

template <int BLOCK>
__global__ void __launch_bounds__(BLOCK) squares(const real* x, real* partial, int n) {
  __shared__ real cache[BLOCK + kPad];
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  const Clamp<real> clamp = {{-kFloor, kLimit}};
  float2 sum = make_float2(0, 0) + make_float2(i < n ? square(clamp(x[i])) : 0, 0);
  cache[threadIdx.x] = sum.x;
  for (int s = BLOCK / 2; s > 0; s /= 2) {
    __syncthreads();
    if (threadIdx.x < s) cache[threadIdx.x] += cache[threadIdx.x + s];
  }
  if (threadIdx.x == 0) partial[blockIdx.x] = cache[0];
}

}  // namespace demo

extern "C" {
__global__ void scale(int n, real factor, real* x) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] *= factor;
}
}

__global__ void grouped(real* x) {
  cg::this_grid().sync();
}

float sum(const vector<float>& values) {
  float total = 0;
#pragma omp parallel for reduction(+ : total)
  for (float v : values) total += v;
  return total;
}

int main(int argc, char** argv) {
  real *d_x, *d_partial;
  CUDA_CHECK(cudaMalloc(&d_x, N * sizeof(real)));
  CUDA_CHECK(cudaMalloc(&d_partial, N / 256 * sizeof(real)));
#ifdef TIMED /* a comment that
                goes on */
  Timer timer;
#endif
  demo::squares<256><<<N / 256, 256>>>(d_x, d_partial, N);
  cout << R"(done }} ")" << sum(x) << endl;
  return 0;
}
