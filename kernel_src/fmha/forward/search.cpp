// For each tile of rows, the tiles of keys that the masks leave: see search.h.
#include "fmha/common/search.h"

namespace kd::fmha {

struct Params : Problem, TileMap {
  int end_multiple;  // Unless 0, the tiles are counted from the sequence's end, rounded up to this.
};

KD_KERNEL(attention_search) {
  await_previous_launch();
  allow_next_launch();
  Work work;
  const Range keys = find_work(p, block_x(), work) ? keys_of_rows(p, work, work.first_row, kBlockM) : Range{};
  const int end = p.end_multiple ? (work.seqlen_k + p.end_multiple - 1) & -p.end_multiple : 0;
  const int origin = u32(end) % kBlockN - kBlockN, first = origin + (keys.begin - origin) / kBlockN * kBlockN;
  const auto box_of = [&](int key) {
    const int last_row = min(work.first_row + kBlockM, row_count(p, work)) - 1;
    return Box{{token_of(p, max(work.first_row, 0)), token_of(p, last_row) + 1},
               {max(key, keys.begin), min(key + kBlockN, keys.end)}};
  };
  const int count = keys.end > keys.begin ? ceil_div(keys.end - first, kBlockN) : 0;
  write_line(p, work, first, kBlockN, count, box_of, [](int) {});
}

}  // namespace kd::fmha
