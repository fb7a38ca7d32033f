// Packs a raw weight. A block takes one unit of 16 rows, and a thread one cell.
#include "formats/formats.h"
#include "formats/staging.h"

namespace kd::gemv {

using namespace formats;

KD_CONSTANT(kFormat, 1);

struct Params {
  const u8* weight;
  i64 weight_strides[2];
  u8* packed;
  i64 rows, row_bytes;
  Divisor units;
  u32 flip;
};

using Format = FormatAt<kFormat>;

KD_KERNEL(pack_weight) {
  const int tile = p.units.divide(block_x()), row = thread_id() / 4, quarter = thread_id() % 4;
  const auto row_at = [&](int i) {
    const i64 source = i64(tile) * kTileRows + i;
    return source < p.rows ? p.weight + source * p.weight_strides[0] : nullptr;
  };
  const RawRow raw =
      stage_unit<Format>(row_at, p.weight_strides[1], p.row_bytes, block_x() - tile * p.units.value, p.flip);

  u8* unit = p.packed + i64(block_x()) * kUnitBytes<Format>;
  Cell<Format>::of(raw, quarter).write(unit, row, quarter);
  for (int i = quarter; i < Format::kFactorBytes; i += 4)
    unit[kCodeBytes<Format> + factor_at<Format>(row, i)] = raw.byte(Format::raw_factor(i));
}

}  // namespace kd::gemv
