// The first launch: a block finds the statistics of one tile of rows, and clears its dQ.
#include "fmha/backward/rows.h"
#include "tile/copy.h"
#include "tile/product.h"

namespace kd::fmha {

constexpr int kTeam = 8;  // The lanes that share a row.
// Below this, float32 has lost the logarithm of a row's sum beside its maximum.
constexpr float kTiedLse = -0x1p27f;

struct Params : Sequences, Rows {
  const Element *dout, *out;  // Their rows are aligned.
  i64 dout_strides[4], out_strides[4];
  const float *lse, *dlse;
  i64 lse_strides[3], dlse_strides[3];
};

// This lane's part of a row's sum.
KD_DEVICE float dot(const Element* a, const Element* b) {
  constexpr int kRun = kHeadV % 8 ? 1 : 8;
  float sum = 0.f;
  KD_UNROLL
  for (int start = 0; start < kHeadV; start += kTeam * kRun) {
    const int column = start + lane_id() % kTeam * kRun;
    if (column >= kHeadV) break;
    const auto x = load<Vec<Element, kRun>>(a + column), y = load<Vec<Element, kRun>>(b + column);
    KD_UNROLL
    for (int i = 0; i < kRun; ++i) sum = fma(to_float(x[i]), to_float(y[i]), sum);
  }
  return sum;
}

// In float32 the matrix unit's errors show in dP - delta. They cancel if the same instructions make both.
constexpr bool kByProduct = kSame<Element, float>;
using OutputTile = SharedTile<Element, kBlockM, kDimV>;
KD_SHARED_BYTES(kByProduct ? 2 * sizeof(OutputTile) : 1);

// By the block: the diagonal of dO O^T.
KD_DEVICE void find_diagonal(const Params& p, const RowTile& tile, float* diagonal) {
  const auto rows_in = [&](const Element* tensor, const i64* strides) {
    const i64 first = offset_of(strides, tile.batch, tile.head, tile.q_start + tile.first_row);
    const EvenRows<const Element> rows = {tensor + first, strides[kToken]};
    return global_tile<kHeadV>(rows, tile.seqlen_q - tile.first_row, kHeadV, 1, true);
  };
  auto& [dout, out] = *reinterpret_cast<OutputTile(*)[2]>(shared_memory());
  load_async(dout, rows_in(p.dout, p.dout_strides)), load_async(out, rows_in(p.out, p.out_strides));
  commit_copies(), wait_copies<0>(), sync_block();
  if (const int first = 16 * uniform(wave_id()); first < kBlockM) {
    Accumulator<16, 16> sums = {};
    multiply_add<1>(sums, rows_of<16>(dout, first), transposed(rows_of<16>(out, first)));
    sums.map([&](float sum, int r, int c) { return r == c ? diagonal[first + r] = sum : sum; });
  }
  sync_block();
}

KD_KERNEL(attention_backward_prepare) {
  await_previous_launch();
  allow_next_launch();
  const RowTile tile = find_row_tile(p, block_x());
  Statistics& statistics = *statistics_of(p, block_x());
  if constexpr (kByProduct) find_diagonal(p, tile, statistics.delta);
  KD_UNROLL
  for (int first = 0; first < kBlockM; first += kThreads / kTeam) {
    const int r = first + thread_id() / kTeam, token = tile.first_row + r;
    const auto at = [&](const i64* strides) {
      return offset_of(strides, tile.batch, tile.head, tile.q_start + token);
    };
    const bool real = r < kBlockM && token < tile.seqlen_q;
    const float lse = real ? p.lse[at(p.lse_strides)] : -infinity();
    float delta = real && !kByProduct ? dot(p.dout + at(p.dout_strides), p.out + at(p.out_strides)) : 0.f;
    delta = wave_reduce<kTeam>(delta, [](float a, float b) { return a + b; });
    if (r >= kBlockM || thread_id() % kTeam) continue;
    if (kByProduct) delta = statistics.delta[r];
    if (real && p.dlse) delta -= p.dlse[at(p.dlse_strides)];

    // Where a huge bias hides a whole row, its keys tie, and each has an equal share.
    const Range keys = visible_keys(p, tile, token);
    const float ceiling = lse > kTiedLse ? 0.f : -fast_log2(float(max(keys.end - keys.begin, 1)));
    const bool empty = lse == -infinity();
    statistics.lse[r] = empty ? infinity() : lse * (kNaturalUnits ? 1.f : kLog2e);
    statistics.ceiling[r] = empty || lse != lse ? lse : ceiling;
    statistics.delta[r] = empty ? 0.f : delta;
  }
  float* totals = dq_totals_of(p, block_x()).data;
  for (int i = 4 * thread_id(); i < kBlockM * kDimQ; i += 4 * kThreads) store(totals + i, Vec<float, 4>{});
  if (thread_id() == 0) p.turns[block_x()] = 0;
}

}  // namespace kd::fmha
