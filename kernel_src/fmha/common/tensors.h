// Q, K and V as tiles in global memory.
#pragma once

#include "fmha/common/work.h"
#include "tile/global.h"

namespace kd::fmha {

// The rows of the work. Decoding reads everything once.
KD_DEVICE auto query_tile(const Problem& p, const Work& work) {
  const auto row = [&p, &work](int r) {
    return in_global(p.q) + offset_of(p.q_strides, work, row_at(p, work, work.first_row + r));
  };
  const int rows = row_count(p, work) - work.first_row;
  return global_tile<kHeadQ, kCanSplit>(row, rows, kHeadQ, p.q_strides[kColumn], p.q_aligned);
}

// A tile of K or V that starts at `first_key`. Its rows are keys, or with kByColumn the head's columns.
// With kEarly it may be used before `await_previous_launch`.
template <int kHeadSize, bool kByColumn, bool kEarly>
KD_DEVICE auto tile_of_keys(const Problem& p, const Work& work, const Stored* tensor, const i64* strides,
                            bool aligned, int first_key) {
  const Stored* head = in_global(tensor) + kv_head(p, work) * strides[kHead];
  const int keys = work.seqlen_k - first_key;
  if constexpr (kPaged) {
    const auto row = [&p, &work, head, strides, first_key](int r) {
      const int key = max(first_key + r, first_live_key(p, work)), entry = p.page_size.divide(key);
      const int page = page_at<kEarly>(p, work, entry);
      return head + page * strides[kBatch] + (key - entry * p.page_size.value) * strides[kToken];
    };
    return global_tile<kHeadSize, kCanSplit>(row, keys, kHeadSize, strides[kColumn], aligned);
  } else {
    const Stored* first = head + work.batch * strides[kBatch] + (work.k_start + first_key) * strides[kToken];
    const EvenRows<const Stored> row = {first, strides[kByColumn ? kColumn : kToken]};
    constexpr int kWidth = kByColumn ? kBlockN : kHeadSize, kAlong = kByColumn ? kToken : kColumn;
    const int rows = kByColumn ? kHeadSize : keys, columns = kByColumn ? keys : kHeadSize;
    return global_tile<kWidth, kCanSplit>(row, rows, columns, strides[kAlong], aligned);
  }
}

template <bool kEarly = false>
KD_DEVICE auto key_tile(const Problem& p, const Work& work, int first_key) {
  return tile_of_keys<kHeadQ, false, kEarly>(p, work, p.k, p.k_strides, p.k_aligned, first_key);
}
template <bool kEarly = false, bool kByColumn = kColumnMajorV>
KD_DEVICE auto value_tile(const Problem& p, const Work& work, int first_key) {
  return tile_of_keys<kHeadV, kByColumn, kEarly>(p, work, p.v, p.v_strides, p.v_aligned, first_key);
}

}  // namespace kd::fmha
