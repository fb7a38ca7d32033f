// Indices, barriers, shuffles and votes. A block is launched with one dimension, and gets its three here.
#pragma once

#include "arch/atomic.h"
#include "arch/lanes.h"
#include "cuda/vectors.h"

namespace kd::cuda {

KD_DEVICE uint3 thread_index() {
  constexpr u32 kX = KD_BLOCK_X, kY = KD_BLOCK_Y, kZ = KD_BLOCK_Z;
  const u32 id = thread_id();
  if constexpr (kY * kZ == 1) return {id, 0, 0};
  return {id % kX, kZ == 1 ? id / kX : id / kX % kY, kZ == 1 ? 0 : id / (kX * kY)};
}
KD_DEVICE uint3 block_index() { return {u32(block_x()), u32(block_y()), u32(block_z())}; }
KD_DEVICE uint3 block_size() { return {KD_BLOCK_X, KD_BLOCK_Y, KD_BLOCK_Z}; }
KD_DEVICE uint3 grid_size() { return {u32(grid_x()), u32(grid_y()), u32(grid_z())}; }

}  // namespace kd::cuda

#define threadIdx kd::cuda::thread_index()
#define blockIdx kd::cuda::block_index()
#define blockDim kd::cuda::block_size()
#define gridDim kd::cuda::grid_size()

#if KD_NVRTC
// Its own warpSize is no constant, its shuffles take no half, and it has dropped those without a mask.
#define warpSize kd_warpSize
#define __shfl_sync kd_shfl_sync
#define __shfl_up_sync kd_shfl_up_sync
#define __shfl_down_sync kd_shfl_down_sync
#define __shfl_xor_sync kd_shfl_xor_sync
#define __ballot_sync kd_ballot_sync
#define __any_sync kd_any_sync
#define __all_sync kd_all_sync
#define __syncwarp kd_syncwarp
#define __shfl kd_shfl
#define __shfl_up kd_shfl_up
#define __shfl_down kd_shfl_down
#define __shfl_xor kd_shfl_xor
#define __ballot kd_ballot
#define __any kd_any
#define __all kd_all
#endif

constexpr int warpSize = kd::kWaveSize;

#define KD_SHUFFLE(masked, plain, kind)                                               \
  template <class T>                                                                  \
  KD_DEVICE T masked(kd::Lanes lanes, T value, int operand, int width = warpSize) {   \
    return kd::shuffle_among<kd::Shuffle::kind>(lanes, value, operand, width);        \
  }                                                                                   \
  template <class T>                                                                  \
  KD_DEVICE T plain(T value, int operand, int width = warpSize, int line = KD_LINE) { \
    return masked(kd::Lanes::active(line), value, operand, width);                    \
  }
KD_SHUFFLE(__shfl_sync, __shfl, kIndex)
KD_SHUFFLE(__shfl_up_sync, __shfl_up, kUp)
KD_SHUFFLE(__shfl_down_sync, __shfl_down, kDown)
KD_SHUFFLE(__shfl_xor_sync, __shfl_xor, kXor)
#undef KD_SHUFFLE

KD_DEVICE kd::LaneMask __ballot_sync(kd::Lanes lanes, int condition) { return kd::ballot(lanes, condition); }
KD_DEVICE int __any_sync(kd::Lanes lanes, int condition) { return kd::ballot(lanes, condition) != 0; }
KD_DEVICE int __all_sync(kd::Lanes lanes, int condition) { return kd::ballot(lanes, !condition) == 0; }
KD_DEVICE kd::LaneMask __ballot(int condition, int line = KD_LINE) {
  return __ballot_sync(kd::Lanes::active(line), condition);
}
KD_DEVICE int __any(int condition, int line = KD_LINE) {
  return __any_sync(kd::Lanes::active(line), condition);
}
KD_DEVICE int __all(int condition, int line = KD_LINE) {
  return __all_sync(kd::Lanes::active(line), condition);
}

KD_DEVICE void __syncwarp(kd::Lanes lanes) { kd::sync_lanes(lanes); }
// A warp of 32 that calls it alone, as in `if (threadIdx.x < 32)`, is right in a wave of 64 too.
KD_DEVICE void __syncwarp(decltype(nullptr) = nullptr, int line = KD_LINE) { kd::sync_lanes({~0u, line}); }

#if !KD_NVRTC
KD_DEVICE kd::LaneMask __activemask(int line = KD_LINE) { return __ballot(true, line); }
KD_DEVICE void __syncthreads() { kd::sync_block(); }

KD_DEVICE int __syncthreads_count(int condition) {
  __shared__ int count;
  if (!kd::thread_id()) count = 0;
  __syncthreads();
  if (condition) kd::atomic_add(&count, 1);
  __syncthreads();
  const int total = count;
  __syncthreads();
  return total;
}
KD_DEVICE int __syncthreads_or(int condition) { return __syncthreads_count(condition) != 0; }
KD_DEVICE int __syncthreads_and(int condition) { return __syncthreads_count(!condition) == 0; }
#endif
