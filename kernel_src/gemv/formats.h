// The weight formats. A weight is `scale * (code - kZero) + offset`; kGroup weights share the two factors.
//
// A row is cut into units of 256 weights, and each group into four quarters of consecutive weights. One
// quarter of all the groups of a unit is a cell: 16 words of four codes, a byte each. Bits of a byte above
// kBits may hold anything. A format says how to get those words, and the factors,
//   - from the bytes of a GGUF file (`raw_codes`, `Factors::from_raw`), and
//   - from what dispatcher/ops/gemv/packing.py made of them (`packed_codes`, `Factors::from_packed`).
// `Factors<kCount>` holds, undecoded, those of groups `first` to `first + kCount` of each batch of eight.
#pragma once

#include "arch/quantized.h"

namespace kd::gemv {

constexpr int kUnit = 256, kTileRows = 16, kBatch = 8;

// A unit of one row in shared memory. It starts `shift` bytes, up to 15, after the aligned `base`.
// With kAlignedUnits that is 0.
struct RawRow {
  const u8* base;
  int shift;

  // The four bytes at `fixed + varying`: a constant, and a multiple of 4. With a `nibble` of 1, their high
  // nibbles are moved down. Neighbours share their loads.
  KD_DEVICE u32 word(int fixed, int varying = 0, int nibble = 0) const {
    const int start = shift + fixed % 4;
    const u8* aligned = base + (start & ~3) + varying + fixed / 4 * 4;
    if (kAlignedUnits && fixed % 4 == 0) return load<u32>(aligned) >> nibble * 4;
    return word_between(load<u32>(aligned), load<u32>(aligned + 4), start % 4u * 8 + nibble * 4);
  }
  KD_DEVICE u32 byte(int at) const { return base[shift + at]; }
  KD_DEVICE u32 half(int at) const { return byte(at) | byte(at + 1) << 8; }
};

KD_DEVICE float half_of(u32 word, int which) { return to_float(f16{u16(word >> 16 * which)}); }

// Blocks of 32 weights that start with an f16 scale, and with kOffset an f16 offset.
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

struct PackedNibbles {
  static constexpr int kBits = 4, kPackedWords = 8;
  static KD_DEVICE u32 packed_codes(const u32* cell, int i) { return cell[i / 2] >> i % 2 * 4; }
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

// Plain bytes. The row's scale is applied at the end, and the kernel sets the row's offset.
struct Int8 {
  static constexpr int kGroup = 32, kBits = 8, kZero = 0, kRawBytes = 256;
  static constexpr bool kHasOffset = true;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return row.word(i / 2 * 32 + i % 2 * 4, quarter * 8);
  }

  template <int kCount>
  struct Factors {
    float row_offset;

    static KD_DEVICE Factors from_raw(const RawRow&, int) { return {}; }
    KD_DEVICE float scale(int, int, int) const { return 1.f; }
    KD_DEVICE float offset(int, int) const { return row_offset; }
  };
};

// In the order of `FORMATS` in dispatcher/ops/gemv/formats.py.
template <int kIndex, class First, class... Rest>
struct Nth : Nth<kIndex - 1, Rest...> {};
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
  using Type = First;
};
using Format = Nth<kFormat, Int8, Q4<false>, Q4<true>, Q8_0, Q4_K, Q6_K>::Type;

// Bytes 0 and 2 of `codes`, less the zero, as an exact pair of T. Under the exponent of `kMagic` the last
// bit of the mantissa is worth 1, so a code placed there needs no conversion.
template <class T>
KD_DEVICE u32 to_pair(u32 codes) {
  constexpr u32 kBoth = 0x10001, kMagic = (kSame<T, f16> ? 0x6400 : 0x4300) * kBoth;
  if constexpr (Format::kBits < 8) {
    constexpr u32 kMask = ((1 << Format::kBits) - 1) * kBoth;
    return exact_difference2<T>(mask_and_flip(codes, kMask, kMagic), kMagic + Format::kZero * kBoth);
  } else if constexpr (kSame<T, f16>) {
    return exact_difference2<T>(mask_and_flip(codes, 0xff * kBoth, kMagic + 128 * kBoth),
                                kMagic + 128 * kBoth);
  } else {
    // bf16 has room for seven bits. The sign bit lands in the exponent, and turns the 128 to subtract into
    // 256.
    return exact_difference2<T>(mask_and_flip(codes, 127 * kBoth, kMagic),
                                mask_and_flip(codes, 128 * kBoth, kMagic));
  }
}

}  // namespace kd::gemv
