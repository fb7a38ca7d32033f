// Blocks of 256 weights, whose groups have quantized scales of their own.
#pragma once

#include "formats/unit.h"

namespace kd::formats {

// Two f16 numbers, which multiply the eight scales and the eight negated offsets of six bits that follow.
struct Q4_K : PackedNibbles {
  static constexpr int kGroup = 32, kZero = 0, kRawBytes = 144, kFactorBytes = 16;
  static constexpr bool kHasOffset = true;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return row.word(16 + i / 4 * 32 + i % 2 * 4, quarter * 8, i / 2 % 2);
  }

  template <int kCount>
  struct Factors {
    Vec<u32, 4> words;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int) {
      return {load<Vec<u32, 4>>(tile + row * kFactorBytes)};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int) {
      return {{{row.word(0), row.word(4), row.word(8), row.word(12)}}};
    }
    // Groups 0 to 3 have a byte each. The others have its top two bits, and a nibble of the last word.
    KD_DEVICE float factor(int which, int first, int i) const {
      const u32 own = words[1 + which];
      const u32 early = own & 0x3f3f3f3fu,
                late = (words[3] >> 4 * which & 0x0f0f0f0fu) | (own >> 2 & 0x30303030u);
      const u32 four = (first + i / 4 * 4 < 4 ? early : late) >> first % 4 * 8;
      return half_of(words[0], which) * float(u8(four >> i % 4 * 8));
    }
    KD_DEVICE float scale(int, int first, int i) const { return factor(0, first, i); }
    KD_DEVICE float offset(int first, int i) const { return -factor(1, first, i); }
  };
};

// Low nibbles, then the top two bits, then 16 signed scales, then the f16 number that multiplies those.
struct Q6_K {
  static constexpr int kGroup = 16, kBits = 6, kZero = 32, kRawBytes = 210, kPackedWords = 12,
                       kFactorBytes = 18;
  static constexpr bool kHasOffset = false;

  // Every fourth word lies in the spare bits of the three before it.
  static KD_DEVICE u32 packed_codes(const u32* cell, int i) {
    const u32* three = cell + i / 4 * 3;
    if (i % 4 < 3) return three[i % 4];
    return merge(merge(three[0] >> 6, three[1] >> 4, 0x03030303u), three[2] >> 2, 0x0f0f0f0fu);
  }
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    const u32 low = row.word(i / 8 * 64 + i % 4 * 16, quarter * 4, i / 4 % 2);
    const u32 high = row.word(128 + i / 8 * 32 + i % 2 * 16, quarter * 4);
    const int from = i / 2 % 4 * 2;
    return merge(low, from > 4 ? high >> (from - 4) : high << (4 - from), 0x0f0f0f0fu);
  }
  static KD_DEVICE u32 merge(u32 inside, u32 outside, u32 mask) {
    return (inside & mask) | (outside & ~mask);
  }

  template <int kCount>
  struct Factors {
    Vec<u32, kCount / 2> scales;  // The two batches alternate.
    u16 common;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int first) {
      return {load<decltype(scales)>(tile + row * 16 + first * 2),
              load<u16>(tile + kTileRows * 16 + row * 2)};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int first) {
      Factors f = {{}, u16(row.half(208))};
      KD_UNROLL
      for (int i = 0; i < 2 * kCount; ++i)
        f.scales[i / 4] |= row.byte(192 + i % 2 * 8 + first + i / 2) << i % 4 * 8;
      return f;
    }
    KD_DEVICE float scale(int batch, int, int i) const {
      return half_of(common, 0) * float(i8(scales[i / 2] >> (i % 2 * 2 + batch) * 8));
    }
    KD_DEVICE float offset(int, int) const { return 0.f; }
  };
};

}  // namespace kd::formats
