// For each tile of keys, the tiles of rows that the masks leave: see search.h.
#include "fmha/common/search.h"

#include "arch/atomic.h"
#include "fmha/backward/work.h"

namespace kd::fmha {

using Params = BackwardProblem;

KD_KERNEL(attention_backward_search) {
  await_previous_launch();
  allow_next_launch();
  KeyWork keys;
  const Range tokens = find_keys(p, block_x(), keys) ? queries_of(p, keys) : Range{};
  const int first = tokens.begin / kBlockM * kBlockM;
  const auto box_of = [&](int row) {
    return Box{{max(row, tokens.begin), min(row + kBlockM, tokens.end)},
               {keys.first_key, min(keys.first_key + kBlockN, keys.seqlen_k)}};
  };
  const auto on_listed = [&](int row) {
    if (kDeterministic) atomic_or(takers_of(p, keys, row, turn_of(keys) / 32), 1u << turn_of(keys) % 32);
  };
  const int count = ceil_div(tokens.end - first, kBlockM);
  write_line(p, {keys, keys.head, 0, 0}, first, kBlockM, count, box_of, on_listed);
}

}  // namespace kd::fmha
