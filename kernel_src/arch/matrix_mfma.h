// AMD CDNA's MFMA 32x32x8 and 16x16x16, with A and B swapped.
//
// Plainly used, MFMA gives a lane one column of C, while an A operand wants one row in a lane. With the
// operands swapped the instruction computes C^T = B * A^T, so a lane holds one row of C, in runs of four
// columns: the very runs that the next product's operand needs. No value leaves its lane.
//
// CDNA4 adds 32x32x16 and 16x16x32, whose lanes hold eight values along k. The former takes the place of
// 32x32x8. To get runs of eight from it, the lanes hold the rows of B in another order. Tiles may be just 16
// deep, so the latter only stands for two steps of 16x16x16: a sum does not care in which order k runs.
#pragma once

#include "arch/arch.h"
#include "arch/lds_amd.h"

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

#if KD_CDNA >= 4
template <class T, int kValues>
KD_DEVICE void mfma(Vec<float, kValues>& d, const Vec<u32, 4>& a, const Vec<u32, 4>& b) {
#if KD_EMULATED
  for (int i = 0; i < 4; i += 2) mfma<T>(d, Vec<u32, 2>{{a[i], a[i + 1]}}, Vec<u32, 2>{{b[i], b[i + 1]}});
#else
  using Halves = _Float16 __attribute__((ext_vector_type(8)));
  using Brains = __bf16 __attribute__((ext_vector_type(8)));
  using Floats = float __attribute__((ext_vector_type(kValues)));
  Floats sum = bit_cast<Floats>(d);
  if constexpr (kSame<T, f16> && kValues == 16) {
    sum = __builtin_amdgcn_mfma_f32_32x32x16_f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0, 0, 0);
  } else if constexpr (kSame<T, f16>) {
    sum = __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0, 0, 0);
  } else if constexpr (kValues == 16) {
    sum = __builtin_amdgcn_mfma_f32_32x32x16_bf16(bit_cast<Brains>(a), bit_cast<Brains>(b), sum, 0, 0, 0);
  } else {
    sum = __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Brains>(a), bit_cast<Brains>(b), sum, 0, 0, 0);
  }
  d = bit_cast<Vec<float, kValues> >(sum);
#endif
}
#endif

template <class T, int kSize>
struct MatrixInstruction {
  static_assert(kSize == 16 || kSize == 32, "this GPU's matrix instructions have a size of 16 or 32");
  static constexpr int kOwn = KD_CDNA >= 4 && kSize == 32 ? 8 : 4;  // A lane's values along k.
  static constexpr int kM = kSize, kN = kSize, kK = 64 * kOwn / kSize;
  static constexpr int kValues = kSize * kSize / 64, kRows = 1, kRun = 4;
  static constexpr int kPadding = KD_CDNA >= 4 ? 8 : 4;  // CDNA4 has 64 banks.
  static constexpr bool kLoadsTransposed = KD_CDNA >= 4;

  using A = Vec<u32, kOwn / 2>;
  using B = A;
  using C = Vec<float, kValues>;

  static KD_DEVICE constexpr int slot(int) { return 0; }
  static KD_DEVICE constexpr int column_step(int e) { return e / kOwn * kK + e % kOwn; }
  static KD_DEVICE int row(int) { return lane_id() % kSize; }
  static KD_DEVICE int column(int e) { return lane_id() / kSize * kOwn + column_step(e); }

  static KD_DEVICE constexpr int pair_slot(int) { return 0; }
  static KD_DEVICE int pair_column(int i) { return column(0) + 2 * i; }
  static KD_DEVICE constexpr int pair_of_b(int i) { return i; }

  // The row of A or of B that a lane holds.
  template <bool kIsB>
  static KD_DEVICE int operand_row(int lane = row(0)) {
    return kIsB && kOwn == 8 ? (lane & ~12) | (lane & 4) << 1 | (lane & 8) >> 1 : lane;
  }
  static KD_DEVICE A load_a(const T* tile, int stride) { return load<A>(tile + row(0) * stride + column(0)); }
  static KD_DEVICE B load_b(const T* tile, int stride) {
    return load<B>(tile + operand_row<true>() * stride + column(0));
  }

#if KD_CDNA >= 4
  template <bool kIsB>
  static KD_DEVICE A load_transposed(const T* tile, int stride) {
    const int first_row = operand_row<kIsB>(row(0) / 16 * 16 + lane_id() % 4 * 4);
    const T* own = tile + (column(0) + lane_id() % 16 / 4) * stride + first_row;
    Vec<u32, 2> runs[kOwn / 4];
    KD_UNROLL
    for (int i = 0; i < kOwn / 4; ++i) runs[i] = amd::read_transposed(own + 4 * i * stride);
    return bit_cast<A>(runs);
  }
#else
  // One instruction reads two words, and none two halves. So a lane reads its neighbour's values too.
  template <bool kIsB>
  static KD_DEVICE A load_transposed(const T* tile, int stride) {
    const T* own = tile + column(0) * stride + row(0) / 2 * 2;
    A a;
    KD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const u32 low = load<u32>(own + 2 * i * stride), high = load<u32>(own + (2 * i + 1) * stride);
#if KD_EMULATED
      a[i] = lane_id() % 2 ? low >> 16 | (high & 0xffff0000u) : u16(low) | high << 16;
#else
      a[i] = __builtin_amdgcn_perm(high, low, lane_id() % 2 ? 0x07060302 : 0x05040100);
#endif
    }
    return a;
  }
#endif

  static KD_DEVICE void multiply(C& c, const A& a, const B& b) { mfma<T>(c, b, a); }

  // Consecutive steps along k.
  template <int kSteps>
  static KD_DEVICE void multiply_steps(C& c, const A (&a)[kSteps], const B (&b)[kSteps]) {
    if constexpr (KD_CDNA >= 4 && sizeof a == 16) {
      mfma<T>(c, bit_cast<Vec<u32, 4> >(b), bit_cast<Vec<u32, 4> >(a));
    } else {
      KD_UNROLL
      for (int k = 0; k < kSteps; ++k) multiply(c, a[k], b[k]);
    }
  }

  template <bool kAnyNan = true>
  static KD_DEVICE A as_operand(const C& c, int step) {
    A a;
    KD_UNROLL
    for (int i = 0; i < kOwn / 2; ++i)
      a[i] = pack2<T, kAnyNan>(c[kOwn * step + 2 * i], c[kOwn * step + 2 * i + 1]);
    return a;
  }

  template <class Combine>
  static KD_DEVICE float row_reduce(float x, Combine combine) {
    return wave_reduce<kWaveSize, kSize>(x, combine);
  }
};

}  // namespace kd
