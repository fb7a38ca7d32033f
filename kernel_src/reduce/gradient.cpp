// The gradients of a row function, once each row's reductions are known.
//
// A thread owns one column of a group of rows. It writes the tensors' gradients, and adds up its share of the
// vectors' and scalars', which gradient_sums.cpp completes.
#include "arch/hints.h"
#include "reduce/gradient_function.h"

namespace kd::gradient {

// Rows whose loads are under way at once. A store between them would hold the later ones back.
constexpr int kBatch = kResults > 4 ? 2 : 8;
static_assert(kGroupRows % kBatch == 0);

KD_KERNEL(gradient_elements) {
  await_previous_launch();
  allow_next_launch();
  const i64 item = i64(block_x()) * kThreads + thread_id(), group = item / p.length;
  if (group >= p.groups) return;
  const int column = item - group * p.length, first = group * kGroupRows;
  const int end = min(first + kGroupRows, p.rows);

  float shares[kResults] = {};
  KD_NO_UNROLL
  for (int row = first; row < end; row += kBatch) {
    float results[kBatch][kResults];
    KD_UNROLL
    for (int k = 0; k < kBatch; ++k) compute(p, min(row + k, end - 1), column, results[k]);
    KD_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      if (row + k >= end) break;
      write_elements(p, row + k, column, results[k]);
      KD_UNROLL
      for (int r = 0; r < kResults; ++r) shares[r] += results[k][r];
    }
  }
  write_shares(p, group, column, shares);
}

}  // namespace kd::gradient
