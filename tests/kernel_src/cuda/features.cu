// Each CHECK holds for every thread, on every target. On an NVIDIA card most of these names are NVRTC's own, so
// there it shows that the expectations are CUDA's. The output has the line of a thread's first failure.
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cooperative_groups.h>
#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#define CHECK(...) failed = (__VA_ARGS__) || failed ? failed : __LINE__
#define FULL ~0ull

// Names that the library has too.
constexpr int kThreads = 128;
struct Params {
  int t, one;
};

__constant__ float kWeights[3] = {0.25f, 0.5f, 0.25f};
extern float4 __shared__ dynamic[];

template <class T>
__device__ T max(const T& a, const T& b) {
  return a < b ? b : a;
}

__device__ float atomicMax(float* address, float value) {
  int old = __float_as_int(-INFINITY), assumed;
  do {
    assumed = old;
    old = atomicCAS((int*)address, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (assumed != old);
  return __int_as_float(old);
}

namespace parts {

__device__ int lanes(Params p) {
  int failed = 0;
  const int t = p.t, lane = t % warpSize, first = t - lane;
  CHECK(__shfl_sync(FULL, t, 3) == first + 3);
  CHECK(__shfl_sync(FULL, t, 11, 8) == t / 8 * 8 + 3);
  CHECK(__shfl_up_sync(FULL, t, 2, 16) == (t % 16 >= 2 ? t - 2 : t));
  CHECK(__shfl_down_sync(0xffffffff, t, warpSize / 2) == (t | warpSize / 2));
  CHECK(__shfl_xor_sync(FULL, t, 4, 4) == (t & ~4));
  CHECK(__shfl_xor(t * 0x100000001ll, 1) == (t ^ 1) * 0x100000001ll);
  CHECK(__shfl_down_sync(FULL, t + 0.1, 1, 2) == (t | 1) + 0.1);
  CHECK(__half2float(__shfl_xor_sync(FULL, __int2half_rn(t), 5)) == (t ^ 5));
  CHECK(__popcll(__ballot_sync(FULL, t % 4 == 0)) == warpSize / 4);
  CHECK(__any_sync(FULL, t == 70) == (first == 64));
  CHECK(__all_sync(FULL, t != 70) == (first != 64));
  return failed;
}

__device__ int branches(Params p) {
  int failed = 0, got = -1;
  const int t = p.t, lane = t % warpSize;
  const auto few = __ballot_sync(FULL, lane < 5);
  if (lane < 5) got = __shfl_sync(few, t, 4) + __ballot_sync(few, lane % 2);
  __syncwarp();
  CHECK(got == (lane < 5 ? t - lane + 4 + 0b1010 : -1));
  if (lane >= 29) got = __popcll(__activemask());
  const int count = __syncthreads_count(t % 3 == 0), any = __syncthreads_or(t == 99), all = __syncthreads_and(t);
  CHECK(lane < 29 || got == warpSize - 29);
  CHECK(count == 43 && any && !all);
  return failed;
}

namespace cg = cooperative_groups;

__device__ int groups(Params p) {
  int failed = 0, got = -1;
  const int t = p.t;
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
  const auto eight = cg::tiled_partition<8>(warp);
  CHECK(block.thread_rank() == t && block.size() == 128 && block.thread_index().x == t % 16);
  CHECK(warp.meta_group_rank() == t / 32 && eight.meta_group_rank() == t % 32 / 8 && eight.meta_group_size() == 4);
  CHECK(cg::reduce(warp, t, cg::plus<int>()) == t / 32 * 1024 + 496);
  if (t / 8 % 2) got = eight.shfl(t, 3) + eight.ballot(t % 8 < 2) + cg::reduce(eight, t % 8, cg::greater<int>{});
  cg::sync(block);
  CHECK(got == (t / 8 % 2 ? t / 8 * 8 + 3 + 0b11 + 7 : -1));
  return failed;
}

template <class T>
__device__ T* buffer() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

__device__ int shared(Params p) {
  int failed = 0;
  const int t = p.t;
  __shared__ union {
    int words[kThreads];
    float2 pairs[kThreads / 2];
  } either;
  volatile __shared__ short a[kThreads], b[2][kThreads];  // __shared__ in a comment;
  either.words[t] = t, a[t] = 2 * t, b[1][t] = 3 * t;
  dynamic[t] = make_float4(t, 1, 2, 3);
  __syncthreads();
  const int u = 127 - t;
  CHECK(either.words[u] == u && a[u] == 2 * u && b[1][u] == 3 * u && sizeof(b) == 4 * kThreads);
  CHECK(buffer<float>()[4 * u] == u && dynamic[u].w == 3);
  CHECK(kWeights[t % 3] == (t % 3 == 1 ? 0.5f : 0.25f));
  return failed;
}

struct alignas(8) Counters {
  unsigned long long wide;
  long long low;
  double real;
  float sum, top, swapped;
  int added, taken, least, most;
  unsigned anded, ored, xored, up, down;
  half2 pair;
  half one;
  __nv_bfloat16 brain;
};

__device__ __forceinline__ int atomics(Params p, Counters* c) {
  int failed = 0;
  const int t = p.t;
  if (t == 0) memset(c, 0, sizeof *c), c->anded = ~0u;
  __syncthreads();
  atomicAdd(&c->wide, 1ull << 33), atomicMin(&c->low, -t * (1ll << 33)), atomicAdd(&c->real, 0.5);
  atomicAdd(&c->sum, t), atomicMax(&c->top, t / 2.f), atomicExch(&c->swapped, 7.f);
  const int ticket = atomicAdd(&c->added, 1);
  atomicSub(&c->taken, 2), atomicMin(&c->least, 5 - t), atomicMax(&c->most, t - 5);
  atomicAnd(&c->anded, ~(1u << t % 8)), atomicOr(&c->ored, 1u << t % 8), atomicXor(&c->xored, t + 1);
  atomicInc(&c->up, 9), atomicDec(&c->down, 9);
  atomicAdd(&c->pair, __floats2half2_rn(1, 2)), atomicAdd(&c->one, half(0.5f)), atomicAdd(&c->brain, __float2bfloat16(1));
  __threadfence();
  const int early = __syncthreads_count(ticket < 10);
  CHECK(early == 10 && c->wide == 1ull << 40 && c->low == -127 * (1ll << 33) && c->real == 64);
  CHECK(c->sum == 8128 && c->top == 63.5f && c->swapped == 7);
  CHECK(c->added == 128 && c->taken == -256 && c->least == -122 && c->most == 122);
  CHECK(c->anded == ~255u && c->ored == 255 && c->xored == 128 && c->up == 8 && c->down == 2);
  CHECK(__high2float(c->pair) == 256 && float(c->one) == 64 && float(c->brain) == 128);
  return failed;
}

template <class One, class Two>
__device__ int narrow(Params p, int digits) {
  int failed = 0;
  const float t = p.t % 8, big = p.one << digits;
  const One a = t, b = 3;
  CHECK(float(a + b) == t + 3 && float(__hsub(a, b)) == t - 3 && float(-a * b) == -3 * t);
  CHECK(float(One(big) + One(1)) == big && float(One(big + 3)) == big + 4 && float(__hfma(a, b, b) / b) == t + 1);
  CHECK(__hlt(a, b) == (t < 3) && (a >= b) == (t >= 3) && float(__hmax(a, b)) == fmaxf(t, 3));
  Two pair(a, b);
  pair += __hmul2(pair, pair);
  pair = __hfma2(pair, Two(b, b), -Two(a, a)) - Two(b, a);
  CHECK(__low2float(pair) == 3 * t * t + 2 * t - 3 && __high2float(pair) == 36 - 2 * t);
  CHECK(float(h2sqrt(Two(a * a, b * b)).x) == t && float(hexp2(a)) == 1 << p.t % 8 && __hisnan(hlog(-b)));
  return failed;
}

__device__ int numbers(Params p) {
  int failed = 0;
  const int one = p.one;
  CHECK(__clz(one << 4) == 27 && __clz(one - 1) == 32 && __ffs(one << 4) == 5 && __ffsll(one - 1) == 0);
  CHECK(__brev(one * 6) == 0x60000000 && __brevll(one) == 1ull << 63 && __popc(-one) == 32);
  CHECK(__byte_perm(0x33221100 * one, 0x77665544, 0x1570) == 0x11557700);
  CHECK(__funnelshift_l(0x80000000 * one, 1, 33) == 3 && __funnelshift_r(2, one, 1) == 0x80000001);
  CHECK(__mulhi(-one, 5) == -1 && __umulhi(-one, 5) == 4 && __umul64hi(-one, 7) == 6 && __mul24(0xffffff * one, 3) == -3);
  CHECK(__dp4a(0x01ff0280 * one, 0x02030401, 10) == -111 && __dp4a(0xff000002u * one, 0x02000003u, 1u) == 517);
  CHECK(__dp4a(make_char4(-1, 2, 3, one), make_char4(5, 6, 7, 8), 0) == 36);
  CHECK(__float2int_rn(2.5f * one) == 2 && __float2int_rd(-0.5f * one) == -1 && __float2int_rz(1e20f * one) == INT_MAX);
  CHECK(__float2uint_ru(-3.f * one) == 0 && __saturatef(1.5f * one) == 1 && lroundf(2.5f * one) == 3);
  CHECK(fabsf(__expf(one) - M_E) < 1e-6 && fabsf(__fdividef(__logf(8.f * one), M_LN2) - 3) < 1e-5f);
  CHECK(fabs(normcdf(1. * one) - 0.8413447460685429) < 1e-15 && ldexpf(one, 3) == 8 && pow(2.f * one, 3) == 8);
  CHECK(isnan(NAN * one) && isinf(-INFINITY * one) && !isfinite(HUGE_VAL * one) && signbit(-0.f * one));
  CHECK(min(one, 2u) == 1 && max(one, 0) == 1 && std::max(0.5f, 1.f * one) == 1 && abs(-one) == 1 && std::abs(-1.5 * one) == 1.5);
  CHECK(1000 * one / (p.t + 1) * (p.t + 1) + 1000 * one % (p.t + 1) == 1000 && (5ll << 40) / (4ll + one) == 1ll << 40);
  static_assert(std::numeric_limits<int8_t>::lowest() == -128 && std::numeric_limits<uint32_t>::min() == 0);
  static_assert(std::numeric_limits<float>::lowest() == -FLT_MAX && std::is_same_v<decltype(exp(1.f)), float>);
  static_assert(alignof(float4) == 16 && alignof(char4) == 4 && alignof(double2) == 16 && sizeof(int3) == 12);
  static_assert(std::enable_if_t<std::is_floating_point_v<float>, std::true_type>::value);
  assert(umin(one, 5) == 1);
  CHECK(std::numeric_limits<float>::infinity() * one > FLT_MAX);
  return failed;
}

}  // namespace parts

extern "C" __global__ void __launch_bounds__(kThreads) probe(int one, int* __restrict__ failures, double* memory) {
  int failed = 0;
  const dim3 size = blockDim;
  const Params p = {int((threadIdx.z * size.y + threadIdx.y) * size.x + threadIdx.x), one};
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  CHECK(size.x == 16 && size.y == 4 && size.z == 2 && gridDim.x == 1 && gridDim.y == 2 && gridDim.z == 3);
  __shared__ parts::Counters counters;
  const int lines[] = {failed,
                       parts::lanes(p),
                       parts::branches(p),
                       parts::groups(p),
                       parts::shared(p),
                       parts::atomics(p, &counters),
                       parts::atomics(p, reinterpret_cast<parts::Counters*>(memory + 16 * block)),
                       parts::narrow<half, half2>(p, 11),
                       parts::narrow<__nv_bfloat16, __nv_bfloat162>(p, 8),
                       parts::numbers(p)};
  for (int line : lines) failed = failed ? failed : line;
  failures[block * kThreads + p.t] = failed;
}
