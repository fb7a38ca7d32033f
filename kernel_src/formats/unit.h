// What the weight formats share. A weight is `scale * (code - kZero) + offset`; kGroup weights share the two
// factors.
//
// A row is cut into units of 256 weights, and each group into four quarters of consecutive weights. One
// quarter of all the groups of a unit is a cell: 16 words of four codes, a byte each. Bits of a byte above
// kBits may hold anything. A format says how to get those words, and the factors,
//   - from the bytes of a GGUF file (`raw_codes`, `Factors::from_raw`), and
//   - from what dispatcher/ops/common/quantized/packing.py made of them (`packed_codes`,
//   `Factors::from_packed`).
// `Factors<kCount>` holds, undecoded, those of groups `first` to `first + kCount` of each batch of eight.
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

struct PackedNibbles {
  static constexpr int kBits = 4, kPackedWords = 8;
  static KD_DEVICE u32 packed_codes(const u32* cell, int i) { return cell[i / 2] >> i % 2 * 4; }
};

// Bytes 0 and 2 of `codes`, less the zero, as an exact pair of T. Under the exponent of `kMagic` the last
// bit of the mantissa is worth 1, so a code placed there needs no conversion.
template <class Format, class T>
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

}  // namespace kd::formats
