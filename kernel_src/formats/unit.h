// What the weight formats share. A weight is `scale * value + offset`, where kGroup weights share the two
// factors, and the value is the integer that a code of kBits stands for.
//
// A row is cut into units of 256 weights, and each group into four quarters of consecutive weights. One
// quarter of all the groups of a unit is a cell: 16 words of four codes, a byte each. Bits of a byte above
// kBits may hold anything. A format gives
//   raw_codes(row, quarter, i)   word `i` of a cell, from the kRawBytes that a GGUF file has for a unit
//   raw_factor(i)                where among those byte `i` of its kFactorBytes lies; see formats/packed.h
//   Factors<kCount>              undecoded, those of groups `first` to `first + kCount` of each batch of
//   eight
#pragma once

#include "arch/quantized.h"

namespace kd::formats {

constexpr int kUnit = 256, kTileRows = 16, kBatch = 8;

// A unit of one row in shared memory. It starts `shift` bytes, up to 15, after the aligned `base`.
struct RawRow {
  const u8* base;
  int shift;
  bool unshifted;  // A constant, which says that `shift` is always 0.

  // The four bytes at `fixed + varying`: a constant, and a multiple of 4. With a `nibble` of 1, their high
  // nibbles are moved down. Neighbours share their loads.
  KD_DEVICE u32 word(int fixed, int varying = 0, int nibble = 0) const {
    const int start = shift + fixed % 4;
    const u8* aligned = base + (start & ~3) + varying + fixed / 4 * 4;
    if (unshifted && fixed % 4 == 0) return load<u32>(aligned) >> nibble * 4;
    return word_between(load<u32>(aligned), load<u32>(aligned + 4), start % 4u * 8 + nibble * 4);
  }
  KD_DEVICE u32 byte(int at) const { return base[shift + at]; }
  KD_DEVICE u32 half(int at) const { return byte(at) | byte(at + 1) << 8; }
};

KD_DEVICE float half_of(u32 word, int which) { return to_float(f16{u16(word >> 16 * which)}); }

// In each byte, the lowest `count` bits of `low`, and above them the bits of `high` from bit `from` on.
KD_DEVICE u32 stack_bits(u32 low, int count, u32 high, int from) {
  const u32 moved = from > count ? high >> (from - count) : high << (count - from);
  return select_bits(low, moved, ((1 << count) - 1) * 0x01010101u);
}

// A code stands for `code - kZero`. Codes of eight bits are signed.
template <int kCodeBits, int kCodeZero = 0>
struct LinearCodes {
  static constexpr int kBits = kCodeBits, kZero = kCodeZero;
  static constexpr bool kHasTable = false;
};

// Eight codes, from `kFirstPositive` on, stand for the bytes of kPositive; the others for those of kNegative,
// negated.
template <u32 kFirstPositive, u64 kPositive, u64 kNegative>
struct TableCodes {
  static constexpr int kBits = 4, kZero = 0;
  static constexpr bool kHasTable = true;

  static constexpr u32 kBias = (kPositive | kNegative) & 0x4040404040404040 ? 128 : 64;

  // The values of the four lowest nibbles plus kBias, a byte each.
  static KD_DEVICE u32 biased(u32 nibbles) {
    constexpr u32 kEach = kBias * 0x01010101u;
    return kFirstPositive ? kEach + look_up_high(kPositive, nibbles) - look_up(kNegative, nibbles)
                          : kEach + look_up(kPositive, nibbles) - look_up_high(kNegative, nibbles);
  }
};

// A table takes a word's codes as its four lowest nibbles, in the order 0, 2, 1, 3.
KD_DEVICE u32 to_nibbles(u32 codes) {
  const u32 clean = codes & 0x0f0f0f0fu;
  return clean | clean >> 12;
}

// Under this exponent the last bit of T's mantissa is worth 1, so an integer placed there needs no
// conversion.
template <class T>
inline constexpr u32 kMagic = kSame<T, f16> ? 0x6400 : 0x4300;

// The values of codes `half` and `half + 2`, as an exact pair of T.
template <class F, class T>
KD_DEVICE u32 table_pair(u32 nibbles, int half) {
  constexpr u32 kHigh = kSame<T, f16> || F::kBias < 128 ? kMagic<T> : 0;  // bf16 has room for seven bits.
  const u32 bytes = F::biased(nibbles);
  const u32 pair = half ? pick_bytes<0x1716>(kHigh, bytes) : pick_bytes<0x1514>(kHigh, bytes);
  return kHigh ? exact_difference2<T>(pair, (kHigh + F::kBias) * 0x10001) : bytes_to_bf16(pair);
}

// The codes that start at bit `at` of each half of `word`, less kLess, as an exact pair of T.
template <class F, class T, int kLess = F::kZero>
KD_DEVICE u32 linear_pair(u32 word, int at) {
  constexpr u32 kBoth = 0x10001;
  if constexpr (F::kBits < 8) {
    // A code that lies higher in the mantissa needs no shift of its own, just a lower exponent.
    constexpr int kMantissa = kSame<T, f16> ? 10 : 7;
    const int above = 8 % F::kBits ? 0 : at % (kMantissa / F::kBits * F::kBits);
    const u32 magic = (kMagic<T> - (above << kMantissa)) * kBoth,
              mask = ((1 << F::kBits) - 1) * kBoth << above;
    return exact_difference2<T>(mask_and_flip(word >> (at - above), mask, magic),
                                magic + (kLess * kBoth << above));
  } else if constexpr (kSame<T, f16>) {
    static_assert(kLess == 0);
    constexpr u32 kMiddle = (kMagic<T> + 128) * kBoth;
    return exact_difference2<T>(mask_and_flip(word >> at, 0xff * kBoth, kMiddle), kMiddle);
  } else {
    static_assert(kLess == 0);
    // bf16 has room for seven bits. The sign bit lands in the exponent, and turns the 128 to subtract into
    // 256.
    return exact_difference2<T>(mask_and_flip(word >> at, 127 * kBoth, kMagic<T> * kBoth),
                                mask_and_flip(word >> at, 128 * kBoth, kMagic<T> * kBoth));
  }
}

// The values of a word of codes, in the order 0, 2, 1, 3.
template <class F, class T>
KD_DEVICE Vec<u32, 2> interleaved_values(u32 codes) {
  if constexpr (F::kHasTable) {
    return {{table_pair<F, T>(to_nibbles(codes), 0), table_pair<F, T>(to_nibbles(codes), 1)}};
  } else {
    return {{linear_pair<F, T>(codes, 0), linear_pair<F, T>(codes, 8)}};
  }
}

}  // namespace kd::formats
