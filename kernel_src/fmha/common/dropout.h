// Dropout on the softmax's weights. The kept ones still lack the factor `dropout_factor(p)`.
#pragma once

#include "fmha/common/work.h"
#include "tile/random.h"

namespace kd::fmha {

KD_DEVICE const WithDropout& dropout_params(const Sequences& p) { return static_cast<const WithDropout&>(p); }
KD_DEVICE float dropout_factor(const Problem& p) { return kDropout ? dropout_params(p).dropout_factor : 1.f; }

// The element (0, 0) of a query head's mask, whose rows are the tokens of the sequence.
KD_DEVICE RandomElement dropout_mask(const Problem& p, int batch, int head) {
  if constexpr (!kDropout) return {};
  const WithDropout& own = dropout_params(p);
  const u64 seed = own.seed + (own.seed_tensor ? *in_global(own.seed_tensor) : 0);
  return random_matrix(seed, u64(batch) << 32 | u32(head));
}

KD_DEVICE bool is_kept(const Problem& p, RandomElement element) {
  return !kDropout || element.bits() >= dropout_params(p).dropout_threshold;
}

// Calls visit(value, whether it is kept), on an Accumulator as `make_scores` takes it.
template <class Scores, class Visit>
KD_DEVICE void for_each_with_dropout(const Problem& p, const Work& work, int first_row, int first_key,
                                     Scores& scores, Visit visit) {
  const auto first_of = [&](int r) {
    const Row row = row_at(p, work, first_row + r);
    return dropout_mask(p, work.batch, row.head).moved(row.token, first_key + Scores::first_column());
  };
  scores.for_each(first_of, [&](float& value, int step, RandomElement first) {
    visit(value, is_kept(p, first.moved(0, step)));
  });
}

// Sets the dropped ones to zero.
template <class Scores>
KD_DEVICE void drop(const Problem& p, const Work& work, int first_row, int first_key, Scores& weights) {
  if constexpr (kDropout)
    for_each_with_dropout(p, work, first_row, first_key, weights,
                          [](float& weight, bool kept) { weight = kept ? weight : 0.f; });
}

}  // namespace kd::fmha
