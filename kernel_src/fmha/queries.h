// Reads Q from global memory, with any strides.
#pragma once

#include "arch/hints.h"
#include "fmha/scores.h"

namespace kd::fmha {

// What every source of a tile tells of itself.
struct Extent {
  int rows, columns;
  i64 row_stride, column_stride;
  bool aligned;
};

struct QuerySource : Extent {
  static constexpr bool kEvenRows = false;
  const Params& p;
  const Work& work;

  KD_DEVICE const Element* row(int r) const {
    return in_global(p.q) + offset_of(p.q_strides, work, row_at(p, work, work.first_row + r));
  }
};

KD_DEVICE QuerySource queries_of(const Params& p, const Work& work) {
  return {{row_count(p, work) - work.first_row, kHeadQ, 0, p.q_strides[kColumn], p.q_aligned != 0}, p, work};
}

// With runs of two, each word of an operand is one load. Nothing converts it, so all are under way at once.
template <class Operand, int kSteps>
KD_DEVICE void load_query_words(const QuerySource& source, int first_row, Operand (&operands)[kSteps]) {
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    const Element* row = source.row(first_row + Unit::row(slot)) + Unit::column(0);
    KD_UNROLL
    for (int half = 0; half < 2 * kSteps; ++half) {
      const bool real = first_row + Unit::row(slot) < source.rows &&
                        (kHeadQ == kDimQ || Unit::column(0) + 8 * half < kHeadQ);
      operands[half / 2][half % 2 * 2 + slot] = real ? load<u32>(row + 8 * half) : 0;
    }
  }
}

// A strip of Q as operands, straight from global memory: read in the layout of a product, which
// `as_operand` knows how to turn into one.
template <int kSteps>
KD_DEVICE void load_query_operands(const QuerySource& source, int first_row, Unit::A (&operands)[kSteps]) {
  if constexpr (Unit::kRun == 2 && kHeadQ % 2 == 0) {
    if (source.aligned) return load_query_words(source, first_row, operands);
  }
  Fragment strip[kDimQ / Unit::kN] = {};
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    if (first_row + Unit::row(slot) >= source.rows) continue;
    const Element* row = source.row(first_row + Unit::row(slot));
    if (Unit::kRun != 2 && source.aligned && kHeadQ % Unit::kRun == 0) {
      Vec<Element, Unit::kRun> run;
      for_each_in_row(strip, slot, [&](float& value, int step) {
        if (kHeadQ < kDimQ && Unit::column(0) + step >= kHeadQ) return;
        if (step % Unit::kRun == 0) run = load<decltype(run)>(row + Unit::column(0) + step);
        value = to_float(run[step % Unit::kRun]);
      });
    } else {
      for_each_in_row(strip, slot, [&](float& value, int step) {
        if (Unit::column(0) + step < kHeadQ)
          value = to_float(row[(Unit::column(0) + step) * source.column_stride]);
      });
    }
  }
  to_operands(strip, operands);
}

}  // namespace kd::fmha
