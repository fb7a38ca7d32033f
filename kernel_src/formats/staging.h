// Brings a raw unit of 16 rows into shared memory, byte by byte, so that any view will do.
#pragma once

#include "formats/unit.h"

namespace kd::formats {

// With the word that `RawRow::word` reads past the last. An odd count of words spreads the rows over the
// banks.
template <class F>
inline constexpr int kStagedPitch = 4 * ((F::kRawBytes + 7) / 4 | 1);

// A block of one thread for each cell calls it, and each thread gets its own row. `row_at(row)` is a row's
// first byte, or null. What is not there becomes zeros; bytes are flipped by `flip`.
template <class F, class At>
KD_DEVICE RawRow stage_unit(At row_at, i64 byte_stride, i64 row_bytes, int unit, u8 flip = 0) {
  u8* stage = reinterpret_cast<u8*>(shared_memory());
  KD_NO_UNROLL
  for (int at = thread_id(); at < kStagedPitch<F>; at += 4 * kTileRows) {
    const i64 from = i64(unit) * F::kRawBytes + at;
    const bool inside = at < F::kRawBytes && from < row_bytes;
    u8 bytes[kTileRows];
    KD_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      const u8* first = row_at(row);
      bytes[row] = inside && first ? first[from * byte_stride] ^ flip : 0;
    }
    KD_UNROLL
    for (int row = 0; row < kTileRows; ++row) stage[row * kStagedPitch<F> + at] = bytes[row];
  }
  sync_block();
  return {stage + thread_id() / 4 * kStagedPitch<F>, 0, true};
}

}  // namespace kd::formats
