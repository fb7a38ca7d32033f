// NVIDIA's mma.sync m16n8k16, two side by side. Its accumulator already has the layout of an A operand.
#pragma once

#include "arch/arch.h"

namespace kd {

// Four 8 x 8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
KD_DEVICE Vec<u32, 4> load_matrices(const void* row) {
  Vec<u32, 4> m;
#if KD_EMULATED
  emu::ldmatrix(m.values, row, kTransposed);
#else
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
#endif
  return m;
}

template <class T>
KD_DEVICE void mma_16x8x16(float* c, const u32* a, const u32* b) {
#if KD_EMULATED
  emu::matrix(emu::Instruction::kMma16x8x16, kSame<T, bf16>, c, a, b);
#elif KD_SM < 80
  KD_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#else
#define KD_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<T, bf16>) {
    KD_MMA("bf16");
  } else {
    KD_MMA("f16");
  }
#undef KD_MMA
#endif
}

#if KD_HAS_MATRIX_LACKS_BF16
// The instruction's work and layout, in float arithmetic. The four lanes of a quad share the k of a row of A,
// and of a column of B. A loop keeps the code of a whole tile within the instruction cache.
template <>
KD_DEVICE void mma_16x8x16<bf16>(float* c, const u32* a, const u32* b) {
  KD_NO_UNROLL
  for (int source = 0; source < 4; ++source) {
    KD_UNROLL
    for (int half = 0; half < 2; ++half) {
      Vec<float, 2> rows[2], columns[2];
      KD_UNROLL
      for (int i = 0; i < 2; ++i) {
        rows[i] = unpack2<bf16>(shuffle(a[2 * half + i], lane_id() / 4 * 4 + source));
        columns[i] = unpack2<bf16>(shuffle(b[half], lane_id() % 4 * 8 + i * 4 + source));
      }
      KD_UNROLL
      for (int i = 0; i < 8; ++i) c[i % 4] = fma(rows[i / 2 % 2][i / 4], columns[i % 2][i / 4], c[i % 4]);
    }
  }
}
#endif

template <class T, int kSize>
struct MatrixInstruction {
  static_assert(kSize == 16, "this GPU's matrix instruction has a size of 16");
  static constexpr int kM = 16, kN = 16, kK = 16;
  static constexpr int kValues = 8, kRows = 2, kRun = 2;
  static constexpr int kPadding = 8;
  static constexpr bool kLoadsTransposed = true;

  using A = Vec<u32, 4>;
  using B = Vec<u32, 4>;
  using C = Vec<float, kValues>;

  static KD_DEVICE constexpr int slot(int e) { return e / 2 % 2; }
  static KD_DEVICE constexpr int column_step(int e) { return e / 4 * 8 + e % 2; }
  static KD_DEVICE int row(int slot) { return lane_id() / 4 + slot * 8; }
  static KD_DEVICE int column(int e) { return lane_id() % 4 * 2 + column_step(e); }

  static KD_DEVICE constexpr int pair_slot(int i) { return i % 2; }
  static KD_DEVICE int pair_column(int i) { return column(0) + i / 2 * 8; }
  static KD_DEVICE constexpr int pair_of_b(int i) { return i % 2 * 2 + i / 2; }

  static KD_DEVICE A load_a(const T* tile, int stride) {
    return load_matrices<false>(tile + lane_id() % 16 * stride + lane_id() / 16 * 8);
  }
  template <bool kTransposed = false>
  static KD_DEVICE B load_b(const T* tile, int stride) {
    const int row = lane_id() / 16 * 8 + lane_id() % 8;
    return load_matrices<kTransposed>(tile + row * stride + lane_id() / 8 % 2 * 8);
  }
  static KD_DEVICE A load_a_transposed(const T* tile, int stride) { return load_b<true>(tile, stride); }
  static KD_DEVICE B load_b_transposed(const T* tile, int stride) {
    return load_matrices<true>(tile + lane_id() % 16 * stride + lane_id() / 16 * 8);
  }

  static KD_DEVICE void multiply(C& c, const A& a, const B& b) {
    mma_16x8x16<T>(c.values, a.values, b.values);
    mma_16x8x16<T>(c.values + 4, a.values, b.values + 2);
  }

  template <bool kAnyNan = true>
  static KD_DEVICE A as_operand(const C& c, int) {
    return {{pack2<T, kAnyNan>(c[0], c[1]), pack2<T, kAnyNan>(c[2], c[3]), pack2<T, kAnyNan>(c[4], c[5]),
             pack2<T, kAnyNan>(c[6], c[7])}};
  }

  template <class Combine>
  static KD_DEVICE float row_reduce(float x, Combine combine) {
    return wave_reduce<4>(x, combine);
  }
};

}  // namespace kd
