// Blocks of 256 weights, whose groups have quantized scales of their own.
#pragma once

#include "formats/small_blocks.h"

namespace kd::formats {

// Two f16 numbers, which multiply the eight scales and the eight negated offsets of six bits that follow. The
// block ends in nibbles.
template <int kBytes>
struct SixBitFactors {
  static constexpr int kGroup = 32, kRawBytes = kBytes, kFactorBytes = 16;
  static constexpr bool kHasOffset = true;

  static KD_DEVICE u32 nibbles(const RawRow& row, int quarter, int i) {
    return row.word(kBytes - 128 + i / 4 * 32 + i % 2 * 4, quarter * 8, i / 2 % 2);
  }
  static KD_DEVICE int raw_factor(int i) { return i; }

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
      return half_of(words[0], which) * byte_to_float(four, i % 4);
    }
    KD_DEVICE float scale(int, int first, int i) const { return factor(0, first, i); }
    KD_DEVICE float offset(int, int first, int i) const { return -factor(1, first, i); }
  };
};

struct Q4_K : SixBitFactors<144>, LinearCodes<4> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) { return nibbles(row, quarter, i); }
};

// The fifth bits come before the nibbles.
struct Q5_K : SixBitFactors<176>, LinearCodes<5> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return stack_bits(nibbles(row, quarter, i), 4, row.word(16 + i % 2 * 4, quarter * 8), i / 2);
  }
};

// For groups of 16: the word that holds two bits of each code of word `i`, from bit `two_bits_at(i)` on.
KD_DEVICE u32 two_bits(const RawRow& row, int quarter, int i, int start) {
  return row.word(start + i / 8 * 32 + i % 2 * 16, quarter * 4);
}
KD_DEVICE int two_bits_at(int i) { return i / 2 % 4 * 2; }

// A byte for each group of 16, from kStart on; the block ends in one f16 number, which multiplies those as
// signed scales. With kOffset it ends in two: for their low nibbles, and for the negated offsets above them.
template <int kBytes, int kStart, bool kOffset>
struct ByteFactors {
  using Common = Either<kOffset, u32, u16>;
  static constexpr int kGroup = 16, kRawBytes = kBytes, kFactorBytes = 16 + sizeof(Common);
  static constexpr bool kHasOffset = kOffset;

  // The two batches alternate.
  static KD_DEVICE int raw_factor(int i) {
    return i < 16 ? kStart + i % 2 * 8 + i / 2 : kBytes - kFactorBytes + i;
  }

  template <int kCount>
  struct Factors {
    Vec<u32, kCount / 2> bytes;
    Common common;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int first) {
      return {load<decltype(bytes)>(tile + row * 16 + first * 2),
              load<Common>(tile + kTileRows * 16 + row * int(sizeof(Common)))};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int first) {
      Factors f = {{}, Common(kOffset ? row.word(kBytes - 4) : row.half(kBytes - 2))};
      KD_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) f.bytes[i / 4] |= row.byte(raw_factor(i) + first) << i % 4 * 8;
      return f;
    }
    KD_DEVICE u32 byte(int batch, int i) const { return bytes[i / 2] >> (i % 2 * 2 + batch) * 8; }
    KD_DEVICE float scale(int batch, int, int i) const {
      return half_of(common, 0) * (kOffset ? float(byte(batch, i) & 15) : float(i8(byte(batch, i))));
    }
    KD_DEVICE float offset(int batch, int, int i) const {
      return kOffset ? -half_of(common, 1) * float(byte(batch, i) >> 4 & 15) : 0.f;
    }
  };
};

struct Q2_K : ByteFactors<84, 0, true>, LinearCodes<2> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return two_bits(row, quarter, i, 16) >> two_bits_at(i);
  }
};

// Low nibbles, then the top two bits.
struct Q6_K : ByteFactors<210, 192, false>, LinearCodes<6, 32> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    const u32 low = row.word(i / 8 * 64 + i % 4 * 16, quarter * 4, i / 4 % 2);
    return stack_bits(low, 4, two_bits(row, quarter, i, 128), two_bits_at(i));
  }
};

// Third bits, then the low two. Then 16 scales of six bits, less 32: their nibbles, then their top two bits.
// An f16 number multiplies those.
struct Q3_K : LinearCodes<3, 4> {
  static constexpr int kGroup = 16, kRawBytes = 110, kFactorBytes = 14;
  static constexpr bool kHasOffset = false;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    const u32 low = two_bits(row, quarter, i, 32) >> two_bits_at(i);
    return stack_bits(low, 2, row.word(i % 2 * 16, quarter * 4), i / 2);
  }
  static KD_DEVICE int raw_factor(int i) { return 96 + i; }

  template <int kCount>
  struct Factors {
    Vec<u32, kCount == 8 ? 2 : 1> low;
    u32 high;
    u16 common;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int first) {
      return {load<decltype(low)>(tile + row * 8 + first / 4 * 4), load<u32>(tile + kTileRows * 8 + row * 4),
              load<u16>(tile + kTileRows * 12 + row * 2)};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int first) {
      Factors f = {{{row.word(96, first / 4 * 4)}}, row.word(104), u16(row.half(108))};
      if constexpr (kCount == 8) f.low[1] = row.word(100);
      return f;
    }
    KD_DEVICE float scale(int batch, int first, int i) const {
      const u32 tops = high >> (first / 4 + i / 4) * 2;
      const u32 four =
          (stack_bits(low[i / 4] >> 4 * batch, 4, tops, 4 * batch) & 0x3f3f3f3fu) >> first % 4 * 8;
      return half_of(common, 0) * float(int(u8(four >> i % 4 * 8)) - 32);
    }
    KD_DEVICE float offset(int, int, int) const { return 0.f; }
  };
};

// An f16 number, which multiplies eight scales of six bits, less 32: their top two bits, then their nibbles.
struct IQ4_XS : IQ4Codes {
  static constexpr int kGroup = 32, kRawBytes = 136, kFactorBytes = 8;
  static constexpr bool kHasOffset = false;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return block_nibbles(row, quarter, i, 16, 8);
  }
  static KD_DEVICE int raw_factor(int i) { return i; }

  template <int kCount>
  struct Factors {
    Vec<u32, 2> words;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int) {
      return {load<Vec<u32, 2>>(tile + row * kFactorBytes)};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int) { return {{{row.word(0), row.word(4)}}}; }
    KD_DEVICE float scale(int, int first, int i) const {
      const u32 low = words[1] >> 4 * first >> 4 * i & 15, top = words[0] >> 2 * first >> (12 + 2 * i) & 0x30;
      return half_of(words[0], 0) * float(int(low | top) - 32);
    }
    KD_DEVICE float offset(int, int, int) const { return 0.f; }
  };
};

}  // namespace kd::formats
