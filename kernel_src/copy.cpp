// Copies between any two strided views of one shape, or fills a view with one value.
// Constants: Word (the element as an unsigned integer), kFill, kMaxRank.
#include "arch/arch.h"

KD_KERNEL(strided_copy) {
  using namespace kd;
  allow_next_launch();
  await_previous_launch();
  for (i64 i = i64(block_x()) * kThreads + thread_id(); i < p.count; i += i64(grid_x()) * kThreads) {
    i64 rest = i, from = 0, to = 0;
    // Axis 0 is the innermost. The outermost takes what is left, so one axis costs no division.
    KD_UNROLL
    for (int axis = 0; axis < kMaxRank; ++axis) {
      if (axis >= p.rank) continue;
      const i64 outer = axis + 1 < p.rank ? rest / p.shape[axis] : 0;
      const i64 index = rest - outer * p.shape[axis];
      from += index * p.source_strides[axis];
      to += index * p.target_strides[axis];
      rest = outer;
    }
    p.target[to] = kFill ? Word(p.value) : p.source[from];
  }
}
