// Arithmetic on two 16-bit floats that share a 32-bit word.
#pragma once

#include "arch/convert.h"
#include "arch/math.h"

namespace kd {

// Its low (kHalf 0) or high value, twice. In this form NVIDIA's instructions select it for free.
template <int kHalf>
KD_DEVICE u32 repeat_half(u32 word) {
#if KD_NVIDIA && !KD_EMULATED
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[kHalf]));
  return word;
#else
  return u16(word >> 16 * kHalf) * 0x10001u;
#endif
}

// a * b + c. Where there is no such instruction, it is rounded to float first.
template <class T>
KD_DEVICE u32 fma2(u32 a, u32 b, u32 c) {
#if KD_NVIDIA && !KD_EMULATED
  if constexpr (kSame<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
  } else if constexpr (KD_SM >= 80) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
  }
#elif !KD_EMULATED
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  if constexpr (kSame<T, f16>)
    return bit_cast<u32>(__builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
#endif
  const Vec<float, 2> x = unpack2<T>(a), y = unpack2<T>(b), z = unpack2<T>(c);
  return pack2<T, false>(fma(x[0], y[0], z[0]), fma(x[1], y[1], z[1]));
}

}  // namespace kd
