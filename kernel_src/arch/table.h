// A tensor that a traced function reads, at indices that may be anything.
#pragma once

#include "arch/arch.h"
#include "arch/hints.h"

namespace kd {

// It has at least one element. One of no axes has kRank 1.
template <class T, int kRank>
struct Table {
  const T* data;
  int shape[kRank], strides[kRank];

  KD_DEVICE Table(const T* first, const int (&extents)[kRank], const int (&steps)[kRank]) : data(first) {
    KD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) shape[axis] = extents[axis], strides[axis] = steps[axis];
  }

  template <class Index>
  KD_DEVICE bool lacks(int axis, Index index) const {
    return sizeof(Index) > 4 ? u64(index) >= u64(shape[axis]) : u32(index) >= u32(shape[axis]);
  }

  // An index that it lacks gives some element of that axis.
  template <class Result, class... Indices>
  KD_DEVICE Result at(Indices... indices) const {
    const T* element = in_global(data);
    [[maybe_unused]] int axis = 0;
    ((element += i64(int(min(u32(indices), u32(shape[axis] - 1)))) * strides[axis], ++axis), ...);
    return read_scalar<Result>(element);
  }
};

}  // namespace kd
