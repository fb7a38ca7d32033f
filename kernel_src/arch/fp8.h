// Conversions of OCP's E4M3. gfx942 has instructions for another kind of fp8, which are never used.
#pragma once

#include "arch/pairs.h"
#include "arch/quantized.h"

namespace kd {

constexpr float kLargestFp8 = 448.f;

// The four fp8 of a word, as two pairs of f16 or bf16. Either type holds them exactly.
template <class T>
KD_DEVICE Vec<u32, 2> widen4(u32 word) {
  const auto pair_of = [](float low, float high) {
    return kSame<T, f16> ? pack2<f16>(low, high) : join_halves<1>(bit_cast<u32>(low), bit_cast<u32>(high));
  };
#if (KD_CDNA >= 4 || KD_RDNA >= 4) && !KD_EMULATED
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(word, false);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(word, true);
  return {{pair_of(low[0], low[1]), pair_of(high[0], high[1])}};
#else
  Vec<u32, 2> halves;
#if KD_SM >= 89 && !KD_EMULATED
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(halves[0]), "=r"(halves[1])
      : "r"(word));
#else
  // With one more bit in its exponent, an fp8 is an f16 that is 256 times too small. NaN sets that bit.
  constexpr u32 kTops = 0x80808080u, kFactors = 0x5c005c00u, kNegativeZeros = 0x80008000u;
  const u32 magnitudes = word & ~kTops, marked = magnitudes | ((magnitudes + 0x01010101u) & kTops);
  const u32 upper = (word & kTops) | (marked >> 1 & ~kTops), lower = word << 7 & kTops;
  halves[0] = fma2<f16>(pick_bytes<0x5140>(lower, upper), kFactors, kNegativeZeros);
  halves[1] = fma2<f16>(pick_bytes<0x7362>(lower, upper), kFactors, kNegativeZeros);
#endif
  const Vec<float, 2> low = unpack2<f16>(halves[0]), high = unpack2<f16>(halves[1]);
  return kSame<T, f16> ? halves : Vec<u32, 2>{{pair_of(low[0], low[1]), pair_of(high[0], high[1])}};
#endif
}

template <class T>
KD_DEVICE Vec<u32, 4> widen8(u32 first, u32 second) {
  const Vec<u32, 2> low = widen4<T>(first), high = widen4<T>(second);
  return {{low[0], low[1], high[0], high[1]}};
}

KD_DEVICE float to_float(fp8 x) { return unpack2<f16>(widen4<f16>(x.bits)[0])[0]; }

// Two floats as two fp8, `low` at the lower address. It rounds to nearest even, and clamps to ±448.
KD_DEVICE u16 pack2_fp8(float low, float high) {
#if KD_SM >= 89 && !KD_EMULATED
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto narrow = [](float x) {
    const float size = min(abs(x), kLargestFp8);
    const u32 bits = bit_cast<u32>(size);
    // Beside 2^14, a float's last place is the step between subnormal fp8.
    const u32 subnormal = bit_cast<u32>(size + 0x1p14f) & 0xf;
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (x != x ? 0x7f : size < 0x1p-6f ? subnormal : normal) | (bit_cast<u32>(x) >> 24 & 0x80);
  };
  return u16(narrow(low) | narrow(high) << 8);
#endif
}

}  // namespace kd
