// Conversions between float and the 16-bit types. All of them round to nearest even.
#pragma once

#include "arch/types.h"

namespace kd {

KD_DEVICE float to_float(float x) { return x; }
KD_DEVICE float to_float(bf16 x) { return bit_cast<float>(u32(x.bits) << 16); }

KD_DEVICE float to_float(f16 x) {
#if KD_EMULATED
  return emu::half_to_float(x.bits);
#elif KD_NVIDIA
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
#else
  return float(bit_cast<_Float16>(x));
#endif
}

// A scalar operand, which came as a number or as a tensor of no axes. The latter is memory like any other, so
// it is read after `await_previous_launch`.
template <class T>
KD_DEVICE T read_scalar(T number) {
  return number;
}
template <class T, class Stored>
KD_DEVICE T read_scalar(const Stored* tensor) {
  if constexpr (kSame<Stored, f16> || kSame<Stored, bf16>) {
    return T(to_float(*tensor));
  } else {
    return T(*tensor);
  }
}

template <class T>
KD_DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else if constexpr (kSame<T, f16>) {
#if KD_EMULATED
    return {emu::float_to_half(x)};
#elif KD_NVIDIA
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
#else
    return bit_cast<f16>(_Float16(x));
#endif
  } else {
    static_assert(kSame<T, bf16>);
#if KD_SM >= 80 && !KD_EMULATED
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
#elif KD_CDNA >= 4 && !KD_EMULATED
    return bit_cast<bf16>(__bf16(x));
#else
    const u32 bits = bit_cast<u32>(x);
    return {u16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  }
}

// Two floats as two 16-bit values in one word, `low` at the lower address.
//
// Where bf16 is rounded by integer arithmetic, half of that is the care for a NaN with bits in its low half.
// Without kAnyNan such a one may become a number. AMD's arithmetic gives none, unless it is given one.
// NVIDIA's gives no other, so there the care is always taken.
template <class T, bool kAnyNan = true>
KD_DEVICE u32 pack2(float low, float high) {
#if KD_SM >= 80 && !KD_EMULATED
  u32 word;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#elif KD_CDNA >= 4 && !KD_EMULATED
  using Floats = float __attribute__((ext_vector_type(2)));
  using Halves = _Float16 __attribute__((ext_vector_type(2)));
  using Brains = __bf16 __attribute__((ext_vector_type(2)));
  if constexpr (kSame<T, f16>) {
    return bit_cast<u32>(__builtin_convertvector(Floats{low, high}, Halves));
  } else {
    return bit_cast<u32>(__builtin_convertvector(Floats{low, high}, Brains));
  }
#else
  if constexpr (kSame<T, bf16>) {
    const auto rounded = [](float x) {
      const u32 bits = bit_cast<u32>(x);
      return (kAnyNan || KD_NVIDIA) && x != x ? 0x7fff0000u : bits + 0x7fff + (bits >> 16 & 1);
    };
#if KD_AMD && !KD_EMULATED
    return __builtin_amdgcn_perm(rounded(high), rounded(low), 0x07060302);
#else
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000u);
#endif
  }
  return from_float<T>(low).bits | u32(from_float<T>(high).bits) << 16;
#endif
}

template <class T>
KD_DEVICE Vec<float, 2> unpack2(u32 word) {
  if constexpr (kSame<T, bf16>) {
    return {{bit_cast<float>(word << 16), bit_cast<float>(word & 0xffff0000u)}};
  } else {
    return {{to_float(f16{u16(word)}), to_float(f16{u16(word >> 16)})}};
  }
}

}  // namespace kd
