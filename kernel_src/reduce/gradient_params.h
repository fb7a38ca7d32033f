// What gradient.cpp takes, apart from the function's own tensors and scalars: gradient_function.h adds those.
#pragma once

#include "arch/arch.h"

namespace kd::gradient {

KD_CONSTANT(kGroupRows, 32);

struct Problem {
  int rows, length, groups;
  const float* totals;  // For each row, the values that come from its reductions.
};

template <class T>
KD_DEVICE T& at(T* matrix, const i64 (&strides)[2], i64 row, int column) {
  return matrix[row * strides[0] + column * strides[1]];
}

}  // namespace kd::gradient
