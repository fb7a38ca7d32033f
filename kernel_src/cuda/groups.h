// Of cooperative groups, the block and its tiles of up to 32 threads. A tile is the same in a wave of any
// size.
#pragma once

#include "cuda/threads.h"

namespace cooperative_groups {

struct thread_block {
  KD_DEVICE static void sync() { __syncthreads(); }
  KD_DEVICE static unsigned thread_rank() { return kd::thread_id(); }
  KD_DEVICE static constexpr unsigned size() { return KD_BLOCK_X * KD_BLOCK_Y * KD_BLOCK_Z; }
  KD_DEVICE static constexpr unsigned num_threads() { return size(); }
  KD_DEVICE static dim3 thread_index() { return threadIdx; }
  KD_DEVICE static dim3 group_index() { return blockIdx; }
  KD_DEVICE static dim3 group_dim() { return blockDim; }
  KD_DEVICE static dim3 dim_threads() { return blockDim; }
};

template <unsigned kSize>
struct thread_block_tile {
  static_assert(kSize && kSize <= 32 && !(kSize & (kSize - 1)), "a tile has 1, 2, 4, 8, 16 or 32 threads");
  unsigned parent_size;

  KD_DEVICE static constexpr unsigned size() { return kSize; }
  KD_DEVICE static constexpr unsigned num_threads() { return kSize; }
  KD_DEVICE static unsigned thread_rank() { return kd::thread_id() % kSize; }
  KD_DEVICE unsigned meta_group_rank() const { return kd::thread_id() % parent_size / kSize; }
  KD_DEVICE unsigned meta_group_size() const { return (parent_size + kSize - 1) / kSize; }
  KD_DEVICE static void sync() { __syncwarp(mask()); }
  KD_DEVICE static unsigned ballot(int condition) { return __ballot_sync(mask(), condition) >> first_lane(); }
  KD_DEVICE static int any(int condition) { return __any_sync(mask(), condition); }
  KD_DEVICE static int all(int condition) { return __all_sync(mask(), condition); }

#define KD_SHUFFLE(name, function)                   \
  template <class T>                                 \
  KD_DEVICE static T name(T value, unsigned other) { \
    return function(mask(), value, other, kSize);    \
  }
  KD_SHUFFLE(shfl, __shfl_sync)
  KD_SHUFFLE(shfl_up, __shfl_up_sync)
  KD_SHUFFLE(shfl_down, __shfl_down_sync)
  KD_SHUFFLE(shfl_xor, __shfl_xor_sync)
#undef KD_SHUFFLE

 private:
  KD_DEVICE static int first_lane() { return kd::thread_id() % warpSize / kSize * kSize; }
  KD_DEVICE static kd::u64 mask() { return ((kd::u64(1) << kSize) - 1) << first_lane(); }
};

KD_DEVICE thread_block this_thread_block() { return {}; }

template <unsigned kSize, class Parent>
KD_DEVICE thread_block_tile<kSize> tiled_partition(const Parent&) {
  return {Parent::size()};
}

template <class Group>
KD_DEVICE void sync(const Group& group) {
  group.sync();
}

template <unsigned kSize, class T, class Operation>
KD_DEVICE T reduce(const thread_block_tile<kSize>& tile, T value, Operation operation) {
  KD_UNROLL
  for (unsigned step = kSize / 2; step; step /= 2) value = operation(value, tile.shfl_xor(value, step));
  return value;
}

#define KD_OPERATION(name, result)                            \
  template <class T>                                          \
  struct name {                                               \
    KD_DEVICE T operator()(T a, T b) const { return result; } \
  };
KD_OPERATION(plus, a + b)
KD_OPERATION(less, b < a ? b : a)
KD_OPERATION(greater, a < b ? b : a)
#undef KD_OPERATION

}  // namespace cooperative_groups
