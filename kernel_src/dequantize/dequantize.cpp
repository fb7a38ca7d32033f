// Decodes chosen rows of a quantized table. A block takes one unit of 16 of them, and a thread one cell.
#include "formats/formats.h"
#include "formats/staging.h"

namespace kd::lookup {

using namespace formats;

KD_TYPE(Element, bf16);
KD_CONSTANT(kFormat, 1);
KD_CONSTANT(kPacked, true);
KD_TYPE(Index, i64);

struct Params {
  const u8* weight;
  i64 weight_strides[2];
  const Index* indices;
  Element* out;
  i64 count, row_bytes;
  int rows, length;
  Divisor units;
};

using Format = FormatAt<kFormat>;
using Factors = Format::Factors<kBatch>;
constexpr int kSteps = Format::kGroup / 16;  // The words of a cell in one group.

// The table's row for that row of the output, or -1.
KD_DEVICE int source_of(const Params& p, i64 place) {
  if (place >= p.count) return -1;
  const i64 index = p.indices[place];
  return index >= 0 && index < p.rows ? int(index) : -1;
}

// This thread's quarter of each group of the unit at `out`, of which `left` weights are in the row.
// `values_at(i)` gives those of word `i` as pairs of f16.
template <class At>
KD_DEVICE void write_cell(Element* out, int left, const Factors& factors, bool found, At values_at) {
  KD_UNROLL
  for (int group = 0; group < kUnit / Format::kGroup; ++group) {
    if (group * Format::kGroup >= left) break;
    const float scale = found ? factors.scale(group / kBatch, 0, group % kBatch) : not_a_number();
    const float offset = factors.offset(group / kBatch, 0, group % kBatch);
    Vec<Element, 4 * kSteps> weights;
    KD_UNROLL
    for (int e = 0; e < 4 * kSteps; ++e) {
      // A raw word's come in the order 0, 2, 1, 3.
      const int pair = kPacked ? e / 2 % 2 : e % 2, half = kPacked ? e % 2 : e / 2 % 2;
      const float value = half_of(values_at(group * kSteps + e / 4)[pair], half);
      weights[e] = from_float<Element>(Format::kHasOffset ? fma(scale, value, offset) : scale * value);
    }
    store_streaming(out + group * Format::kGroup + thread_id() % 4 * 4 * kSteps, weights);
  }
}

KD_KERNEL(dequantize) {
  const int tile = p.units.divide(block_x()), unit = block_x() - tile * p.units.value;
  const i64 first = i64(tile) * kTileRows, place = first + thread_id() / 4;
  const int source = source_of(p, place), quarter = thread_id() % 4;
  const auto write = [&](const Factors& factors, auto values_at) {
    if (place >= p.count) return;
    write_cell(p.out + place * p.length + unit * kUnit, p.length - unit * kUnit, factors, source >= 0,
               values_at);
  };

  if constexpr (kPacked) {
    Cell<Format> cell = {};
    Factors factors = {};
    if (source >= 0) {
      const u8* bytes = p.weight + (i64(source / kTileRows) * p.units.value + unit) * kUnitBytes<Format>;
      cell = cell.read(bytes, source % kTileRows, quarter);
      factors = factors.from_packed(bytes + kCodeBytes<Format>, source % kTileRows, 0);
    }
    write(factors, [&](int i) { return cell.values<f16>(i); });
  } else {
    const auto row_at = [&](int i) {
      const int row = source_of(p, first + i);
      return row >= 0 ? p.weight + row * p.weight_strides[0] : nullptr;
    };
    const RawRow raw = stage_unit<Format>(row_at, p.weight_strides[1], p.row_bytes, unit);
    write(Factors::from_raw(raw, 0),
          [&](int i) { return interleaved_values<Format, f16>(Format::raw_codes(raw, quarter, i)); });
  }
}

}  // namespace kd::lookup
