// Where the tiles of K and V are in global memory, in the form that TileCopy reads.
#pragma once

#include "arch/hints.h"
#include "fmha/queries.h"

namespace kd::fmha {

struct StridedSource : Extent {
  static constexpr bool kEvenRows = true;
  const Element* first;

  KD_DEVICE const Element* row(int r, bool = false) const { return first + r * row_stride; }
};

struct PagedSource : Extent {
  static constexpr bool kEvenRows = false;
  const Params& p;
  const Work& work;
  const Element* head;
  i64 page_stride;
  int first_key;

  KD_DEVICE const Element* row(int r, bool early = false) const {
    const int key = max(first_key + r, first_live_key(p, work)), entry = p.page_size.divide(key);
    const i32* listed = page_entry(p, work, entry);
    const int page = clamp(early ? read_early(listed) : *listed, 0, p.last_page);
    return head + page * page_stride + (key - entry * p.page_size.value) * row_stride;
  }
};

// A tile of K or V that starts at `first_key`. Its rows are keys, or with kByColumn the head's columns.
template <int kHeadSize, bool kByColumn = false>
KD_DEVICE auto keys_of(const Params& p, const Work& work, const Element* tensor, const i64* strides,
                       bool aligned, int first_key) {
  const Element* head = in_global(tensor) + kv_head(p, work) * strides[kHead];
  const int keys = work.seqlen_k - first_key;
  const Extent extent = kByColumn ? Extent{kHeadSize, keys, strides[kColumn], strides[kToken], aligned}
                                  : Extent{keys, kHeadSize, strides[kToken], strides[kColumn], aligned};
  if constexpr (kPaged) {
    return PagedSource{extent, p, work, head, strides[kBatch], first_key};
  } else {
    return StridedSource{extent,
                         head + work.batch * strides[kBatch] + (work.k_start + first_key) * strides[kToken]};
  }
}

}  // namespace kd::fmha
