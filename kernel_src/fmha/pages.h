// Where a paged cache holds a key.
#pragma once

#include "arch/hints.h"
#include "fmha/work.h"

namespace kd::fmha {

struct PageRow {
  int page, row;
};

// The sequence's row of the block table.
KD_DEVICE const i32* pages_of(const Params& p, const Work& work) {
  return in_global(p.block_table) + work.batch * p.block_table_strides[0];
}

// `early` is for a look-up before the launch ahead has ended.
KD_DEVICE PageRow find_key(const Params& p, const i32* pages, int key, bool early) {
  const int entry = p.page_size.divide(key);
  const i32* listed = pages + entry * p.block_table_strides[1];
  return {clamp(early ? read_early(listed) : *listed, 0, p.last_page), key - entry * p.page_size.value};
}

}  // namespace kd::fmha
