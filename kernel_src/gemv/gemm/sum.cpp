// Adds up, in order, the parts of y that the blocks of portable.cpp have left.
#include "arch/arch.h"

namespace kd::gemv {

KD_TYPE(Element, bf16);

struct Params {
  const float* partial;  // [part][vector][row]
  Element* y;
  i64 partial_stride, y_stride;
  int rows, vectors, parts;
};

KD_KERNEL(gemm_sum) {
  const u32 index = block_x() * kThreads + thread_id(), vector = index / p.rows, row = index % p.rows;
  await_previous_launch();
  allow_next_launch();
  if (vector >= u32(p.vectors)) return;
  float sum = 0.f;
  for (int part = 0; part < p.parts; ++part)
    sum += p.partial[(part * p.vectors + vector) * p.partial_stride + row];
  p.y[vector * p.y_stride + row] = from_float<Element>(fma(sum, 0.f, sum));  // An infinity becomes a NaN.
}

}  // namespace kd::gemv
