// From one score to its probability P and its gradient dS = P (dO V^T - delta).
#pragma once

#include "fmha/backward/score_mod_slope.h"
#include "fmha/backward/work.h"

namespace kd::fmha {

KD_CONSTANT(kScoreMod, false);

// Takes a gradient back through the step that `make_scores` is at.
KD_DEVICE float through(const Problem& p, Stage stage, float gradient, float score, const Work& work, int row,
                        int key) {
  if (kSoftcap && stage == kAfterSoftcap) return gradient * fma(-score, score, 1.f);
  if (kScoreMod && stage == kBeforeScoreMod)
    return gradient * score_mod_slope(p, score, work.batch, work.head, row, key);
  return gradient;
}

// See Statistics.
KD_DEVICE float probability_of(const Problem& p, float score, float lse, float ceiling) {
  const float exponent = kNaturalUnits ? (score - lse) * kLog2e : fma(score, p.to_exponent, -lse);
  // `min` would drop the NaN of an index outside a mod's tensor. So it should, in a tile's spare rows.
  return kModsRead && score != score && ceiling > -infinity() ? score : fast_exp2(min(exponent, ceiling));
}

KD_DEVICE float weighted(float gradient, float probability) {
  return kScoreMod && probability == 0.f ? 0.f : probability * gradient;  // A hidden key's slope may be NaN.
}

}  // namespace kd::fmha
