// AMD RDNA's WMMA 16x16x16, with A and B swapped as for MFMA, so that a lane holds one row of C.
//
// RDNA4 gives each half-wave eight consecutive columns. A sum does not care in which order k runs, as long
// as both operands agree, so those eight serve as the next operand as they are. RDNA3 interleaves the
// columns between the half-waves and wants all sixteen in every lane: that takes one exchange.
// RDNA2 has no matrix unit, and does the work of RDNA3's instruction with dot products.
#pragma once

#include "arch/arch.h"

namespace kd {

using WmmaOperand = Vec<u32, KD_RDNA <= 3 ? 8 : 4>;

#if KD_RDNA == 2
// d[e] += the dot product of `b` and the word of row 2 * e + lane / 16, which that lane has as `a`. A word
// holds f16, i8 or a float. Each half-wave has all rows, so DPP reaches them within the instruction that
// multiplies. LLVM would spend a second one on that.
template <class T, int kElement = 0, class Sum>
KD_DEVICE void add_rows(Vec<Sum, 8>& d, u32 a, u32 b) {
  if constexpr (kElement == 0) {
    const u32 next = shuffle_xor<1>(a);
    a = lane_id() < 16 ? a : next;
  }
  Sum& sum = d[kElement];
#if KD_EMULATED
  using Word = Vec<T, 4 / sizeof(T)>;
  const Word row = bit_cast<Word>(shuffle(a, lane_id() / 16 * 16 + 2 * kElement)), column = bit_cast<Word>(b);
  for (u32 k = 0; k < 4 / sizeof(T); ++k)
    sum += read_scalar<Sum>(row.values + k) * read_scalar<Sum>(column.values + k);
#else
#define KD_DOT(name) asm(name " %0, %1, %2 row_share:%3" : "+v"(sum) : "v"(a), "v"(b), "n"(2 * kElement))
  if constexpr (kSame<T, f16>) {
    KD_DOT("v_dot2c_f32_f16_dpp");
  } else if constexpr (kSame<T, i8>) {
    KD_DOT("v_dot4c_i32_i8_dpp");
  } else {
    KD_DOT("v_fmac_f32_dpp");
  }
#undef KD_DOT
#endif
  if constexpr (kElement < 7) add_rows<T, kElement + 1>(d, a, b);
}
#endif

// The instruction as AMD defines it: d[i][j] += a[i][k] * b[k][j].
template <class T>
KD_DEVICE void wmma(Vec<float, 8>& d, const WmmaOperand& a, const WmmaOperand& b) {
#if KD_RDNA == 2
  KD_UNROLL
  for (int i = 0; i < 8; ++i) {
    if constexpr (kSame<T, f16>) {
      add_rows<f16>(d, a[i], b[i]);
    } else {
      add_rows<float>(d, a[i] << 16, b[i] << 16);
      add_rows<float>(d, a[i] & 0xffff0000u, b[i] & 0xffff0000u);
    }
  }
#elif KD_EMULATED
  emu::matrix(KD_RDNA == 3 ? emu::Instruction::kWmmaRdna3 : emu::Instruction::kWmmaRdna4, kSame<T, bf16>,
              d.values, a.values, b.values);
#else
  using Halves = _Float16 __attribute__((ext_vector_type(sizeof(WmmaOperand) / 2)));
  using Shorts = short __attribute__((ext_vector_type(sizeof(WmmaOperand) / 2)));
  using Floats = float __attribute__((ext_vector_type(8)));
#if KD_RDNA == 3
#define KD_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32
#else
#define KD_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12
#endif
  Floats sum = bit_cast<Floats>(d);
  if constexpr (kSame<T, f16>) {
    sum = KD_WMMA(f16)(bit_cast<Halves>(a), bit_cast<Halves>(b), sum);
  } else {
    sum = KD_WMMA(bf16)(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sum);
  }
#undef KD_WMMA
  d = bit_cast<Vec<float, 8> >(amd::before_any_branch(sum));
#endif
}

template <class T, int kSize>
struct MatrixInstruction {
  static_assert(kSize == 16, "this GPU's matrix instruction has a size of 16");
  static constexpr bool kInterleaved = KD_RDNA <= 3;
  static constexpr int kM = 16, kN = 16, kK = 16;
  static constexpr int kValues = 8, kRows = 1, kRun = kInterleaved ? 1 : 8;
  static constexpr int kPadding = 8;
  static constexpr bool kLoadsTransposed = false;

  using A = WmmaOperand;
  using B = WmmaOperand;
  using C = Vec<float, kValues>;

  static KD_DEVICE constexpr int slot(int) { return 0; }
  static KD_DEVICE constexpr int column_step(int e) { return kInterleaved ? 2 * e : e; }
  static KD_DEVICE int row(int) { return lane_id() % 16; }
  static KD_DEVICE int column(int e) { return lane_id() / 16 * kRun + column_step(e); }

  static KD_DEVICE constexpr int pair_slot(int) { return 0; }
  static KD_DEVICE int pair_column(int i) { return (kInterleaved ? 0 : column(0)) + 2 * i; }
  static KD_DEVICE constexpr int pair_of_b(int i) { return i; }

  static KD_DEVICE A load_a(const T* tile, int stride) {
    return load<A>(tile + row(0) * stride + pair_column(0));
  }
  static KD_DEVICE B load_b(const T* tile, int stride) { return load_a(tile, stride); }

  static KD_DEVICE void multiply(C& c, const A& a, const B& b) { wmma<T>(c, b, a); }

  template <bool kAnyNan = true>
  static KD_DEVICE A as_operand(const C& c, int) {
    A a;
    KD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 own = pack2<T, kAnyNan>(c[2 * i], c[2 * i + 1]);
      if constexpr (kInterleaved) {
        const u32 other = shuffle_xor<16>(own);
        const u32 even = lane_id() < 16 ? own : other, odd = lane_id() < 16 ? other : own;
        a[2 * i] = (even & 0xffffu) | odd << 16;
        a[2 * i + 1] = even >> 16 | (odd & 0xffff0000u);
      } else {
        a[i] = own;
      }
    }
    return a;
  }

  template <class Combine>
  static KD_DEVICE float row_reduce(float x, Combine combine) {
    return wave_reduce<kWaveSize, 16>(x, combine);
  }
};

}  // namespace kd
