// Every weight format.
#pragma once

#include "formats/small_blocks.h"
#include "formats/super_blocks.h"

namespace kd::formats {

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

// In the order of `FORMATS` in dispatcher/ops/common/quantized/formats.py.
template <int kIndex>
using FormatAt = Nth<kIndex, Int8, Q4<false>, Q4<true>, Q8_0, Q4_K, Q6_K>;

}  // namespace kd::formats
