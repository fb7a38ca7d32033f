// The matrix unit on signed bytes: C[16 x 16] += A[16 x 32] * B[16 x 32]^T, with sums of 32 bits.
//
// A sum does not care in which order k runs. So two neighbouring bytes take the place of each 16-bit element
// of `Matrix`, whose loads and layouts all serve.
#pragma once

#include "arch/matrix.h"

namespace kd {

struct ByteMatrix : Matrix<bf16, 16> {
  using C = Vec<int, kValues>;
  static constexpr int kK = 32;

  template <bool kIsB>
  static KD_DEVICE A load_bytes(const i8* tile, int stride) {
    return load_operand<kIsB, false>(reinterpret_cast<const bf16*>(tile), stride / 2);
  }

  // AMD's instructions take A and B swapped, as for floats.
  static KD_DEVICE void multiply(C& c, const A& a, const B& b) {
#if KD_NVIDIA
    KD_UNROLL
    for (int half = 0; half < 2; ++half) {
      int* d = c.values + 4 * half;
#if KD_EMULATED
      emu::byte_matrix(emu::Instruction::kMma16x8x16, d, a.values, b.values + 2 * half);
#elif KD_SM < 80
      KD_UNROLL
      for (int i = 0; i < 4; ++i) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(b[2 * half + i / 2]));
      }
#else
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
#endif
    }
#elif KD_RDNA == 2
    KD_UNROLL
    for (int i = 0; i < kPairs; ++i) add_rows<i8>(c, b[i], a[i]);
#elif KD_EMULATED
#if KD_CDNA
    emu::byte_matrix(emu::Instruction::kMfma16x16x16, c.values, b.values, a.values);
#else
    emu::byte_matrix(KD_RDNA == 3 ? emu::Instruction::kWmmaRdna3 : emu::Instruction::kWmmaRdna4, c.values,
                     b.values, a.values);
#endif
#else
    using Ints = int __attribute__((ext_vector_type(kValues)));
    Ints sum = bit_cast<Ints>(c);
#if KD_CDNA >= 3
    sum = __builtin_amdgcn_mfma_i32_16x16x32_i8(bit_cast<long>(b), bit_cast<long>(a), sum, 0, 0, 0);
#elif KD_CDNA
    KD_UNROLL
    for (int half = 0; half < 2; ++half)
      sum = __builtin_amdgcn_mfma_i32_16x16x16i8(b[half], a[half], sum, 0, 0, 0);
#else
    using Half = int __attribute__((ext_vector_type(sizeof(A) / 8)));
    const auto left = bit_cast<Vec<Half, 2> >(b), right = bit_cast<Vec<Half, 2> >(a);
    KD_UNROLL
    for (int half = 0; half < 2; ++half) {
#if KD_RDNA == 3
      sum = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, left[half], true, right[half], sum, false);
#else
      sum = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, left[half], true, right[half], sum, false);
#endif
    }
    sum = amd::before_any_branch(sum);
#endif
    c = bit_cast<C>(sum);
#endif
  }
};

}  // namespace kd
