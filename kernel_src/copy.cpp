// Copies between any two strided views of one shape, or fills a view with one value.
#include "arch/arch.h"

namespace kd {

KD_TYPE(Word, u16);  // The element as an unsigned integer.
KD_CONSTANT(kFill, false);
KD_CONSTANT(kMaxRank, 8);

struct Params {
  const Word* source;
  Word* target;
  u64 value;  // For kFill.
  i64 count;
  int rank;
  i64 shape[kMaxRank], source_strides[kMaxRank], target_strides[kMaxRank];
};

KD_KERNEL(strided_copy) {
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

}  // namespace kd
