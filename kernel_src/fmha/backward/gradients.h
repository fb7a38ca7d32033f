// The probabilities P and the gradients dS of one tile of scores, from tiles in shared memory.
#pragma once

#include "fmha/backward/arithmetic.h"
#include "fmha/common/dropout.h"
#include "fmha/common/tensors.h"
#include "tile/copy.h"
#include "tile/patches.h"

namespace kd::fmha {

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

// dS = P (dO V^T - delta), taken back through `score_mod` and the softcap as far as the scaled product Q K^T.
// With kOfBias it stops where the bias is added. Both start as zeros. Dropout leaves its factor out of P.
template <bool kOfBias = false>
KD_DEVICE void find_gradients(const Problem& p, const Work& work, int first_key, const QueryTiles& queries,
                              const KeyTiles& keys, Scores& probabilities, Scores& gradients) {
  if (!probabilities.has_patch()) return;
  const int patch = probabilities.first_row(), first_row = work.first_row + patch;
  // Unless pinned, all that follows from each key is hoisted out of the loop, which has no registers for it.
  first_key = pinned(first_key + probabilities.first_column());
  const RandomElement mask = dropout_mask(p, work.batch, work.head).moved(first_row, first_key);
  add_product<false>(probabilities, queries.q, transposed(keys.k));  // As the forward pass has it.
  add_product(gradients, queries.dout, transposed(keys.v));
  // Else AMD's compiler sinks that product below the masks' branches, and holds its terms until then.
  if constexpr (kSame<Element, float>)
    gradients.own.map([](float dp, int, int) { return bit_cast<float>(per_lane(bit_cast<int>(dp))); });

  Scores::Patch &scores = probabilities.own, slopes = {};
  slopes.map([](float, int, int) { return 1.f; });
  const Range unmasked = keys_of_all_rows(p, work, first_row, Scores::Patch::kRows);
  make_scores(p, work, first_row, first_key, unmasked, scores, [&](Stage stage) {
    if (kOfBias && stage == kAfterSoftcap) return;
    const auto chain = [&](int r, int c, float& slope, float score) {
      slope = through(p, stage, slope, score, work, first_row + r, first_key + c);
    };
    for_each_place(chain, slopes, scores);
  });

  const Statistics& rows = queries.statistics;
  const auto differentiate = [&](int r, int c, float& score, float& dp, float slope) {
    const float probability = probability_of(p, score, rows.lse[patch + r], rows.ceiling[patch + r]);
    const bool kept = is_kept(p, mask.moved(r, c));
    dp = weighted(fma(kept ? dp : 0.f, dropout_factor(p), -rows.delta[patch + r]) * slope, probability);
    score = kept ? probability : 0.f;
  };
  for_each_place(differentiate, scores, gradients.own, slopes);
}

}  // namespace kd::fmha
