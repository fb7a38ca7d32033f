// Blocks of 32 weights that start with an f16 scale, and with kOffset an f16 offset.
#pragma once

#include "formats/unit.h"

namespace kd::formats {

template <int kBlockBytes, bool kOffset>
struct SmallBlocks {
  static constexpr int kGroup = 32, kRawBytes = 8 * kBlockBytes, kHalves = kOffset ? 2 : 1;
  static constexpr int kFactorBytes = 16 * kHalves;
  static constexpr bool kHasOffset = kOffset;

  template <int kCount>
  struct Factors {
    Vec<u32, kCount * kHalves / 2> words;

    static KD_DEVICE Factors from_packed(const u8* tile, int row, int first) {
      return {load<decltype(words)>(tile + row * kFactorBytes + first * 2 * kHalves)};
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
    KD_DEVICE float offset(int, int i) const { return kOffset ? half_of(words[i * kHalves / 2], 1) : 0.f; }
  };
};

// q4_0, and with an offset q4_1. The low nibbles are the first half of a block.
template <bool kOffset>
struct Q4 : SmallBlocks<kOffset ? 20 : 18, kOffset>, PackedNibbles {
  static constexpr int kZero = kOffset ? 0 : 8, kHeader = kOffset ? 4 : 2;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return row.word(i / 2 * (kHeader + 16) + kHeader + i % 2 * 4, quarter % 2 * 8, quarter / 2);
  }
};

// Codes of eight bits are signed, and have no zero.
struct Q8_0 : SmallBlocks<34, false> {
  static constexpr int kBits = 8, kZero = 0, kPackedWords = 16;

  static KD_DEVICE u32 packed_codes(const u32* cell, int i) { return cell[i]; }
  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return row.word(i / 2 * 34 + 2 + i % 2 * 4, quarter * 8);
  }
};

}  // namespace kd::formats
