// AMD CDNA's MFMA 32x32x8 and 16x16x16, with A and B swapped.
//
// Plainly used, MFMA gives a lane one column of C, while an A operand wants one row in a lane. With the
// operands swapped the instruction computes C^T = B * A^T, so a lane holds one row of C, in runs of four
// columns: the very runs that the next product's operand needs. No value leaves its lane.
#pragma once

#include "arch/arch.h"

namespace kd {

// The instruction as AMD defines it: d[i][j] += a[i][k] * b[k][j].
template <class T, int kValues>
KD_DEVICE void mfma(Vec<float, kValues>& d, const Vec<u32, 2>& a, const Vec<u32, 2>& b) {
#if KD_EMULATED
  emu::matrix(kValues == 16 ? emu::Instruction::kMfma32x32x8 : emu::Instruction::kMfma16x16x16,
              kSame<T, bf16>, d.values, a.values, b.values);
#else
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Shorts = short __attribute__((ext_vector_type(4)));
  using Floats = float __attribute__((ext_vector_type(kValues)));
  Floats sum = bit_cast<Floats>(d);
  if constexpr (kSame<T, f16> && kValues == 16) {
    sum = __builtin_amdgcn_mfma_f32_32x32x8f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0, 0, 0);
  } else if constexpr (kSame<T, f16>) {
    sum = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0, 0, 0);
#if KD_CDNA == 1
  } else {
    // CDNA1's instructions for bf16 have half the depth.
    using Pair = short __attribute__((ext_vector_type(2)));
    KD_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kValues == 16) {
        sum = __builtin_amdgcn_mfma_f32_32x32x4bf16(bit_cast<Pair>(a[i]), bit_cast<Pair>(b[i]), sum, 0, 0, 0);
      } else {
        sum = __builtin_amdgcn_mfma_f32_16x16x8bf16(bit_cast<Pair>(a[i]), bit_cast<Pair>(b[i]), sum, 0, 0, 0);
      }
    }
#else
  } else if constexpr (kValues == 16) {
    sum = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sum, 0, 0, 0);
  } else {
    sum = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sum, 0, 0, 0);
#endif
  }
  d = bit_cast<Vec<float, kValues> >(sum);
#endif
}

template <class T, int kSize>
struct MatrixInstruction {
  static_assert(kSize == 16 || kSize == 32, "this GPU's matrix instructions have a size of 16 or 32");
  static constexpr int kM = kSize, kN = kSize, kK = 256 / kSize;
  static constexpr int kValues = kSize * kSize / 64, kRows = 1, kRun = 4;
  static constexpr int kPadding = 4;
  static constexpr bool kLoadsTransposed = false;

  using A = Vec<u32, 2>;
  using B = Vec<u32, 2>;
  using C = Vec<float, kValues>;

  static KD_DEVICE constexpr int slot(int) { return 0; }
  static KD_DEVICE constexpr int column_step(int e) { return e / 4 * kK + e % 4; }
  static KD_DEVICE int row(int) { return lane_id() % kSize; }
  static KD_DEVICE int column(int e) { return lane_id() / kSize * 4 + column_step(e); }

  static KD_DEVICE constexpr int pair_slot(int) { return 0; }
  static KD_DEVICE int pair_column(int i) { return column(0) + 2 * i; }
  static KD_DEVICE constexpr int pair_of_b(int i) { return i; }

  static KD_DEVICE A load_a(const T* tile, int stride) { return load<A>(tile + row(0) * stride + column(0)); }
  static KD_DEVICE B load_b(const T* tile, int stride) { return load_a(tile, stride); }

  static KD_DEVICE void multiply(C& c, const A& a, const B& b) { mfma<T>(c, b, a); }

  static KD_DEVICE A as_operand(const C& c, int step) {
    return {{pack2<T>(c[4 * step], c[4 * step + 1]), pack2<T>(c[4 * step + 2], c[4 * step + 3])}};
  }

  template <class Combine>
  static KD_DEVICE float row_reduce(float x, Combine combine) {
    return wave_reduce<kWaveSize, kSize>(x, combine);
  }
};

}  // namespace kd
