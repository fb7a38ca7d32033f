// What every kernel of attention writes.
#pragma once

#include "arch/arch.h"

namespace kd::fmha {

KD_TYPE(Element, bf16);
KD_CONSTANT(kHeadV, 128);        // The head size of V and of the output.
KD_CONSTANT(kWideStores, true);  // The output's rows are aligned, and whole multiples of 16 bytes.
constexpr int kDimV = (kHeadV + 31) / 32 * 32;  // As tiles have it.

// The axes of every array of strides.
enum Axis { kBatch, kHead, kToken, kColumn };

struct Outputs {
  Element* out;
  i64 out_strides[4];
  float* lse;  // Null unless it is wanted.
  i64 lse_strides[3];
};

KD_DEVICE i64 offset_of(const i64* strides, int batch, int head, int token) {
  return batch * strides[kBatch] + head * strides[kHead] + token * strides[kToken];
}

}  // namespace kd::fmha
