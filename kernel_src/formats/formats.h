// Every weight format.
#pragma once

#include "formats/packed.h"
#include "formats/small_blocks.h"
#include "formats/super_blocks.h"

namespace kd::formats {

// Plain bytes. The row's scale is applied at the end, and the kernel sets the row's offset.
struct Int8 : LinearCodes<8> {
  static constexpr int kGroup = 32, kRawBytes = 256, kFactorBytes = 0;
  static constexpr bool kHasOffset = true;

  static KD_DEVICE u32 raw_codes(const RawRow& row, int quarter, int i) {
    return row.word(i / 2 * 32 + i % 2 * 4, quarter * 8);
  }
  static KD_DEVICE int raw_factor(int) { return 0; }

  template <int kCount>
  struct Factors {
    float row_offset;

    static KD_DEVICE Factors from_packed(const u8*, int, int) { return {}; }
    static KD_DEVICE Factors from_raw(const RawRow&, int) { return {}; }
    KD_DEVICE float scale(int, int, int) const { return 1.f; }
    KD_DEVICE float offset(int, int, int) const { return row_offset; }
  };
};

// In the order of `FORMATS` in dispatcher/ops/common/quantized/formats.py.
template <int kIndex>
using FormatAt = Nth<kIndex, Int8, Q4<false>, Q4<true>, Q8_0, Q4_K, Q6_K, Q5<false>, Q5<true>, Q2_K, Q3_K,
                     Q5_K, IQ4_NL, IQ4_XS, MXFP4>;

}  // namespace kd::formats
