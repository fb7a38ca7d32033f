// Arithmetic on small integers that share a 32-bit word.
#pragma once

#include "arch/arch.h"

namespace kd {

// `sum` plus the products of the four signed bytes of `a` with those of `b`.
KD_DEVICE int dot4(u32 a, u32 b, int sum) {
#if KD_EMULATED
  for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
  return sum;
#elif KD_NVIDIA
  return __dp4a(int(a), int(b), sum);
#elif KD_CDNA || KD_RDNA == 2
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}

// The sum of `value` over the wave, in every lane.
KD_DEVICE int wave_sum(int value) {
#if KD_SM >= 80 && !KD_EMULATED
  return __reduce_add_sync(0xffffffffu, value);
#else
  return wave_reduce(value, [](int a, int b) { return a + b; });
#endif
}

// The word that starts `bits`, below 32, into the 64 bits of `low` and `high`.
KD_DEVICE u32 word_between(u32 low, u32 high, int bits) {
#if KD_EMULATED
  return u32((u64(high) << 32 | low) >> bits);
#elif KD_NVIDIA
  return __funnelshift_r(low, high, bits);
#else
  return __builtin_amdgcn_alignbit(high, low, bits);
#endif
}

// Four of the eight bytes of `a` and then `b`. Each nibble of kSelector names one, from the lowest up.
template <u32 kSelector>
KD_DEVICE u32 pick_bytes(u32 a, u32 b) {
#if KD_EMULATED
  const auto byte = [&](int i) {
    return u32(u8((u64(b) << 32 | a) >> (kSelector >> 4 * i & 7) * 8)) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
#elif KD_NVIDIA
  return __byte_perm(a, b, kSelector);
#else
  constexpr u32 kSpread = (kSelector & 0xff00) << 8 | (kSelector & 0xff);
  return __builtin_amdgcn_perm(b, a, (kSpread << 4 | kSpread) & 0x07070707u);
#endif
}

// The low (kHalf 0) or high 16 bits of `a` and of `b`, those of `a` at the lower address.
template <int kHalf>
KD_DEVICE u32 join_halves(u32 a, u32 b) {
  return pick_bytes<(kHalf ? 0x7632 : 0x5410)>(a, b);
}

// For each of the four lowest `nibbles`, that byte of `table`, or 0 from 8 on. Its bytes are below 128.
KD_DEVICE u32 look_up(u64 table, u32 nibbles) {
#if KD_EMULATED
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i, nibbles >>= 4)
    bytes |= nibbles & 8 ? 0 : u32(u8(table >> nibbles % 8 * 8)) << 8 * i;
  return bytes;
#elif KD_NVIDIA
  // A selector's top bit asks for the byte's sign. `__byte_perm` would clear it.
  // Blocks have one axis. Adding its zero keeps the compiler from loading the constant anew at every use.
  const u32 low = u32(table) + threadIdx.y;
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(u32(table >> 32)), "r"(nibbles));
  return bytes;
#else
  const u32 spread = pick_bytes<0x5140>(nibbles, nibbles >> 4), beyond = spread & 0x08080808u;
  // The selector 12 gives a zero.
  const u32 selectors = (spread & (0x07070707u - beyond + (beyond >> 3))) | beyond | beyond >> 1;
  return __builtin_amdgcn_perm(u32(table >> 32), u32(table), selectors);
#endif
}

// The same for the nibbles from 8 on, and 0 for the others.
KD_DEVICE u32 look_up_high(u64 table, u32 nibbles) {
#if KD_NVIDIA && !KD_EMULATED
  // The complement as a multiply-add, which spares the integer unit. The compiler must not know the factor.
  const u32 minus_one = threadIdx.y - 1;
  u64 reversed = 0;
  KD_UNROLL
  for (int i = 0; i < 8; ++i) reversed = reversed << 8 | u8(table >> 8 * i);
  return look_up(reversed, nibbles * minus_one + minus_one);
#else
  return look_up(table, nibbles ^ 0x8888);
#endif
}

// (word & mask) ^ flip. Given two constants, NVIDIA's compiler would spend two instructions on it.
KD_DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
#if KD_NVIDIA && !KD_EMULATED
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
  return result;
#else
  return (word & mask) ^ flip;
#endif
}

// The bits of `inside` where `mask` has them, and else those of `outside`. Likewise one instruction.
KD_DEVICE u32 select_bits(u32 inside, u32 outside, u32 mask) {
#if KD_NVIDIA && !KD_EMULATED
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(inside), "r"(outside), "r"(mask));
  return result;
#else
  return (inside & mask) | (outside & ~mask);
#endif
}

// The differences of two pairs of 16-bit floats. T must hold them exactly.
template <class T>
KD_DEVICE u32 exact_difference2(u32 a, u32 b) {
#if KD_NVIDIA && !KD_EMULATED
  if constexpr (kSame<T, f16>) {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
    return a;
  } else if constexpr (KD_SM >= 80) {
    // sm_80 has no subtraction in bf16.
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(a) : "r"(a), "r"(b), "r"(0xbf80bf80u));
    return a;
  }
#elif !KD_EMULATED
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  if constexpr (kSame<T, f16>) return bit_cast<u32>(bit_cast<Pair>(a) - bit_cast<Pair>(b));
#endif
  const Vec<float, 2> x = unpack2<T>(a), y = unpack2<T>(b);
  const float low = x[0] - y[0], high = x[1] - y[1];
  return kSame<T, f16> ? pack2<f16>(low, high) : join_halves<1>(bit_cast<u32>(low), bit_cast<u32>(high));
}

// Byte `i` of a word.
KD_DEVICE float byte_to_float(u32 word, int i) {
#if KD_NVIDIA && !KD_EMULATED
  // Given a cast, the compiler builds each byte of the word apart, and converts it on the slowest unit.
  return bit_cast<float>(__byte_perm(word, bit_cast<u32>(0x1p23f), 0x7650 + i)) - 0x1p23f;
#else
  return float(u8(word >> 8 * i));
#endif
}

// Two 16-bit integers below 256, each less 128, as a pair of bf16.
KD_DEVICE u32 bytes_to_bf16(u32 pair) {
#if KD_SM >= 80 && !KD_EMULATED
  // Read as bf16, they are multiples of 2^-133. No one factor is that large: these are 2^127 and 64.
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7f007f00u), "r"(0x80008000u));
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x42804280u), "r"(0xc300c300u));
  return pair;
#else
  const float low = float(u8(pair)) - 128.f, high = float(u8(pair >> 16)) - 128.f;
  return join_halves<1>(bit_cast<u32>(low), bit_cast<u32>(high));
#endif
}

}  // namespace kd
