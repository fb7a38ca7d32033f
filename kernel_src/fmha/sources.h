// Where the tiles of Q, K and V are in global memory, in the form that TileCopy reads.
#pragma once

#include "arch/hints.h"
#include "fmha/scores.h"

namespace kd::fmha {

struct Extent {
  int rows, columns;
  i64 row_stride, column_stride;
  bool aligned;
};

struct StridedSource : Extent {
  static constexpr bool kEvenRows = true;
  const Element* first;

  KD_DEVICE const Element* row(int r, bool = false) const { return first + r * row_stride; }
};

struct PagedSource : Extent {
  static constexpr bool kEvenRows = false;
  const Params& p;
  const Element* head;
  const i32* pages;
  i64 page_stride;
  int first_key;

  KD_DEVICE const Element* row(int r, bool early = false) const {
    const int key = first_key + r, entry = p.page_size.divide(key);
    const i32* listed = pages + entry * p.block_table_strides[1];
    const int page = clamp(early ? read_early(listed) : *listed, 0, p.last_page);
    return head + page * page_stride + (key - entry * p.page_size.value) * row_stride;
  }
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

// A tile of K or V that starts at `first_key`. Its rows are keys, or with kByColumn the head's columns.
template <int kHeadSize, bool kByColumn = false>
KD_DEVICE auto keys_of(const Params& p, const Work& work, const Element* tensor, const i64* strides,
                       bool aligned, int first_key) {
  const Element* head = in_global(tensor) + kv_head(p, work) * strides[kHead];
  const int keys = work.seqlen_k - first_key;
  const Extent extent = kByColumn ? Extent{kHeadSize, keys, strides[kColumn], strides[kToken], aligned}
                                  : Extent{keys, kHeadSize, strides[kToken], strides[kColumn], aligned};
  if constexpr (kPaged) {
    const i32* pages = in_global(p.block_table) + work.batch * p.block_table_strides[0];
    return PagedSource{extent, p, head, pages, strides[kBatch], first_key};
  } else {
    return StridedSource{extent,
                         head + work.batch * strides[kBatch] + (work.k_start + first_key) * strides[kToken]};
  }
}

// A strip of Q as operands, straight from global memory: read in the layout of a product, which
// `as_operand` knows how to turn into one.
template <int kSteps>
KD_DEVICE void load_query_operands(const QuerySource& source, int first_row, Unit::A (&operands)[kSteps]) {
  Fragment strip[kDimQ / Unit::kN] = {};
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    if (first_row + Unit::row(slot) >= source.rows) continue;
    const Element* row = source.row(first_row + Unit::row(slot));
    if (source.aligned && kHeadQ % Unit::kRun == 0) {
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
