// The probabilities P and the gradients dS of one tile of scores, from tiles in shared memory.
#pragma once

#include "fmha/backward/score_mod_slope.h"
#include "fmha/backward/work.h"
#include "fmha/common/tensors.h"
#include "tile/copy.h"
#include "tile/patches.h"

namespace kd::fmha {

KD_CONSTANT(kScoreMod, false);

using Scores = PatchedSums<kBlockM, kBlockN>;

struct KeyTiles {
  SharedTile<Element, kBlockN, kDimQ> k;
  SharedTile<Element, kBlockN, kDimV> v;
};
struct QueryTiles {
  SharedTile<Element, kBlockM, kDimQ> q;
  SharedTile<Element, kBlockM, kDimV> dout;
  Statistics statistics;
};

KD_DEVICE void load_async(KeyTiles& tiles, const Problem& p, const Work& work, int first_key) {
  load_async(tiles.k, key_tile(p, work, first_key));
  load_async(tiles.v, value_tile(p, work, first_key));
}

// As a TileCopy, for all of QueryTiles.
class QueryCopy {
 public:
  KD_DEVICE void start(QueryTiles& tiles, const BackwardProblem& p, const Work& work) {
    q_.start(tiles.q, rows_in<kHeadQ>(p.q, p.q_strides, work));
    dout_.start(tiles.dout, rows_in<kHeadV>(p.dout, p.dout_strides, work));
    const float* from = statistics_of(p, row_tile(p, work, work.head, work.first_row))->lse;
    if (const int i = 4 * thread_id(); i < 3 * kBlockM)
      copy_async(reinterpret_cast<float*>(&tiles.statistics) + i, from + i);
  }
  KD_DEVICE void finish(QueryTiles& tiles) { q_.finish(tiles.q), dout_.finish(tiles.dout); }

 private:
  template <int kHeadSize>
  using Source = GlobalTile<EvenRows<const Element>, kHeadSize, false>;

  template <int kHeadSize>
  static KD_DEVICE Source<kHeadSize> rows_in(const Element* tensor, const i64* strides, const Work& work) {
    const Element* first = in_global(tensor) + offset_of(strides, work, {work.first_row, work.head});
    return {{first, strides[kToken]}, work.seqlen_q - work.first_row, kHeadSize, 1, true};
  }

  TileCopy<decltype(QueryTiles::q), Source<kHeadQ>> q_;
  TileCopy<decltype(QueryTiles::dout), Source<kHeadV>> dout_;
};

// Calls visit(value of a, value of b, row, column).
template <class Sums, class Visit>
KD_DEVICE void for_each_pair(Sums& a, Sums& b, Visit visit) {
  KD_UNROLL
  for (int slot = 0; slot < Sums::kSlots; ++slot) {
    KD_UNROLL
    for (int i = 0; i < Sums::kPerRow; ++i)
      visit(a.at(slot, i), b.at(slot, i), Sums::row(slot), Sums::first_column() + Sums::step(i));
  }
}

// dS = P (dO V^T - delta), taken back through `score_mod` and the softcap as far as the scaled product Q K^T.
// With kOfBias it stops where the bias is added. Both start as zeros.
template <bool kOfBias = false>
KD_DEVICE void find_gradients(const Problem& p, const Work& work, int first_key, const QueryTiles& queries,
                              const KeyTiles& keys, Scores& probabilities, Scores& gradients) {
  if (!probabilities.has_patch()) return;
  add_product<false>(probabilities, queries.q, transposed(keys.k));  // As the forward pass has it.
  add_product(gradients, queries.dout, transposed(keys.v));

  auto &scores = probabilities.own, &ds = gradients.own;
  const int patch = probabilities.first_row(), first_row = work.first_row + patch;
  first_key += probabilities.first_column();
  const Statistics& rows = queries.statistics;
  ds.map([&](float dp, int r, int) { return dp - rows.delta[patch + r]; });
  const Range unmasked = keys_of_all_rows(p, work, first_row, scores.kRows);
  make_scores(p, work, first_row, first_key, unmasked, scores, [&](Stage stage) {
    for_each_pair(scores, ds, [&](float score, float& gradient, int r, int c) {
      if (kSoftcap && !kOfBias && stage == kAfterSoftcap) gradient *= fma(-score, score, 1.f);
      if (kScoreMod && stage == kBeforeScoreMod)
        gradient *= score_mod_slope(score, work.batch, work.head, first_row + r, first_key + c);
    });
  });
  for_each_pair(scores, ds, [&](float& score, float& gradient, int r, int) {
    const float lse = rows.lse[patch + r];
    const float exponent = kNaturalUnits ? (score - lse) * kLog2e : fma(score, p.to_exponent, -lse);
    score = fast_exp2(min(exponent, rows.ceiling[patch + r]));
    gradient = kScoreMod && score == 0.f ? 0.f : score * gradient;  // A hidden key's slope may be NaN.
  });
}

}  // namespace kd::fmha
