// Blocks of 32 weights.
#pragma once

#include "formats/unit.h"

namespace kd::formats {

// Word `i` of a cell, where blocks of `block_bytes` hold 16 bytes of nibbles from `start` on. The low nibbles
// are the first half of a block.
KD_DEVICE u32 block_nibbles(const RawRow& row, int quarter, int i, int block_bytes, int start) {
  return row.word(i / 2 * block_bytes + start + i % 2 * 4, quarter % 2 * 8, quarter / 2);
}

// A block is an f16 scale, with kOffset an f16 offset, and then kCodeBytes.
template <int kCodeBytes, bool kOffset>
struct SmallBlocks {
  static constexpr int kHalves = kOffset ? 2 : 1, kHeader = 2 * kHalves, kBlockBytes = kHeader + kCodeBytes;
  static constexpr int kGroup = 32, kRawBytes = 8 * kBlockBytes, kFactorBytes = 8 * kHeader;
  static constexpr bool kHasOffset = kOffset;

  static KD_DEVICE int raw_factor(int i) { return i / kHeader * kBlockBytes + i % kHeader; }

  template <int kCount>
  struct Factors {
    Vec<u32, kCount * kHalves / 2> words;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int first) {
      return {load<decltype(words)>(tile + row * kFactorBytes + first * kHeader)};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int first) {
      Factors f = {};
      KD_UNROLL
      for (int i = 0; i < kCount; ++i) {
        // `first` is even, so its blocks start a multiple of 4 bytes in.
        const u32 word = row.word(i * kBlockBytes, first * kBlockBytes);
        f.words[i * kHalves / 2] |= kOffset ? word : (word & 0xffffu) << i % 2 * 16;
      }
      return f;
    }
    KD_DEVICE float scale(int, int, int i) const { return half_of(words[i * kHalves / 2], i * kHalves % 2); }
    KD_DEVICE float offset(int, int, int i) const {
      return kOffset ? half_of(words[i * kHalves / 2], 1) : 0.f;
    }
  };
};

template <bool kOffset>
struct NibbleBlocks : SmallBlocks<16, kOffset> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return block_nibbles(row, quarter, i, NibbleBlocks::kBlockBytes, NibbleBlocks::kHeader);
  }
};

// q4_0, and with an offset q4_1.
template <bool kOffset>
struct Q4 : NibbleBlocks<kOffset>, LinearCodes<4, kOffset ? 0 : 8> {};

// q5_0 and q5_1. A word of fifth bits comes before the nibbles.
template <bool kOffset>
struct Q5 : SmallBlocks<20, kOffset>, LinearCodes<5, kOffset ? 0 : 16> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    const u32 fifths = row.word(i / 2 * Q5::kBlockBytes + Q5::kHeader) >> (quarter * 8 + i % 2 * 4) & 15;
    const u32 low = block_nibbles(row, quarter, i, Q5::kBlockBytes, Q5::kHeader + 4);
    return stack_bits(low, 4, fifths * 0x02040810u, 4);  // The product puts each in its byte.
  }
};

struct Q8_0 : SmallBlocks<32, false>, LinearCodes<8> {
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return row.word(i / 2 * 34 + 2 + i % 2 * 4, quarter * 8);
  }
};

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113.
using IQ4Codes = TableCodes<8, 0x7159453526190d01, 0x0a1623314153687f>;

struct IQ4_NL : NibbleBlocks<false>, IQ4Codes {};

// A byte of exponent, then floats of four bits. Those are doubled, to be integers, and the scale is halved.
struct MXFP4 : TableCodes<0, 0x0c08060403020100, 0x0c08060403020100> {
  static constexpr int kGroup = 32, kRawBytes = 8 * 17, kFactorBytes = 8;
  static constexpr bool kHasOffset = false;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return block_nibbles(row, quarter, i, 17, 1);
  }
  static KD_DEVICE int raw_factor(int i) { return i * 17; }

  template <int kCount>
  struct Factors {
    Unsigned<kCount> exponents;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int first) {
      return {load<Unsigned<kCount>>(tile + row * kFactorBytes + first)};
    }
    static KD_DEVICE Factors from_raw(const RawRow& row, int first) {
      Factors f = {};
      KD_UNROLL
      for (int i = 0; i < kCount; ++i)
        f.exponents |= Unsigned<kCount>(row.byte(raw_factor(first + i))) << 8 * i;
      return f;
    }
    // 2^(exponent - 128). The two smallest are subnormal.
    KD_DEVICE float scale(int, int, int i) const {
      const int exponent = u8(exponents >> 8 * i);
      return bit_cast<float>(max((exponent - 1) * (1 << 23), (exponent + 1) * (1 << 21)));
    }
    KD_DEVICE float offset(int, int, int) const { return 0.f; }
  };
};

}  // namespace kd::formats
