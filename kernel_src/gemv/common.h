// What all the kernels take.
#pragma once

#include "arch/arch.h"

namespace kd::gemv {

KD_TYPE(Element, bf16);  // Of y, and of a floating-point x.

struct Problem {
  const u8* weight;
  const void* x;
  Element* y;
  i64 weight_stride, x_stride, y_strides[2];
  int rows, length, vectors;
  Divisor passes;
  u32 weight_flip;  // See `signed_zero_point`.
  // Those of the int8 format. Each is a number or a tensor, chosen at run time.
  const void *weight_scale, *weight_zero_point, *input_scale, *input_zero_point;
  f64 affine_numbers[4];
  i64 affine_strides[4];
  int affine_types[4];
};

constexpr int kWaves = kThreads / kWaveSize;

// The order of `AFFINE`, and of `AFFINE_TYPES`, in dispatcher/ops/gemv/affine.py.
enum Affine { kWeightScale, kWeightZero, kInputScale, kInputZero };
enum AffineType { kNumber, kF32, kI32, kI8, kU8, kElement };

// The value for a row of the weights, or for an input vector.
template <Affine kWhich>
KD_DEVICE f64 affine(const Problem& p, i64 index) {
  const void* const tensors[] = {p.weight_scale, p.weight_zero_point, p.input_scale, p.input_zero_point};
  const void* data = tensors[kWhich];
  const int type = p.affine_types[kWhich];
  const i64 at = index * p.affine_strides[kWhich];
  if (type == kNumber) return p.affine_numbers[kWhich];
  if constexpr (kWhich == kWeightScale || kWhich == kInputScale) {
    if (type == kF32) return static_cast<const float*>(data)[at];
    return to_float(static_cast<const Element*>(data)[at]);
  } else {
    if (type == kI32) return static_cast<const i32*>(data)[at];
    return type == kI8 ? static_cast<const i8*>(data)[at] : static_cast<const u8*>(data)[at];
  }
}

// Unsigned bytes become signed ones when their top bits are flipped, which lowers them by 128. `flip` is
// that mask for a word, or 0; the zero point moves along.
KD_DEVICE i64 signed_zero_point(f64 zero_point, u32 flip) { return i64(zero_point) - (flip & 128); }

// A row of the weights or a vector, as signed bytes. Their zero points stay out of the loops:
// sum (w - a)(x - b) = sum wx - b sum w - a sum x + K a b.
struct Line {
  f64 scale;
  i64 zero, sum;
};
KD_DEVICE Line row_line(const Problem& p, int row, i64 sum) {
  return {affine<kWeightScale>(p, row), signed_zero_point(affine<kWeightZero>(p, row), p.weight_flip), sum};
}
KD_DEVICE Line vector_line(const Problem& p, int vector, i64 sum, u32 flip) {
  return {affine<kInputScale>(p, vector), signed_zero_point(affine<kInputZero>(p, vector), flip), sum};
}

KD_DEVICE Element integer_output(const Problem& p, i64 products, const Line& row, const Line& vector) {
  constexpr i64 kReach = 32768 + 128;
  const i64 a = row.zero, b = vector.zero;
  // With larger zero points, which only `run` can refuse, 64 bits may not hold the sum.
  const bool fits = u64(a + kReach) <= 2 * kReach && u64(b + kReach) <= 2 * kReach;
  const i64 sum = products - u64(b) * row.sum - u64(a) * vector.sum + u64(p.length) * a * b;
  return from_float<Element>(fits ? float(row.scale * vector.scale * f64(sum)) : not_a_number());
}

}  // namespace kd::gemv
