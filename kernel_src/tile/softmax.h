// The online softmax, over tiles of scores or over whole parts of a row.
#pragma once

#include "tile/registers.h"

namespace kd {

// A row's maximum may lag the true one by this many powers of two. So after the first tile it seldom moves,
// and the output is seldom rescaled. The probabilities stay far inside fp16's range.
constexpr float kMaxLag = 8.f;

// A row that has seen no score has a maximum of -inf, which cannot be subtracted.
KD_DEVICE float shift_of(float maximum) { return maximum == -infinity() ? 0.f : maximum; }

// The sum of exp(logit - maximum). The two stay apart: an LSE would lose the sum beside a huge maximum.
struct alignas(8) Denominator {
  float maximum, sum;

  // A row that saw no score gives 0 and -inf.
  KD_DEVICE float reciprocal() const { return sum == 0.f ? 0.f : fast_rcp(sum); }
  KD_DEVICE float lse() const { return fma(fast_log2(sum), kLn2, maximum); }
};

// One thread's kCount columns of a row: a weighted sum that is not yet divided by its denominator.
template <int kCount>
struct alignas(16) PartialRow {
  float values[kCount];
  Denominator denominator;

  // `factor` is for the other's values. The maximum moves if it lags by more than `lag`.
  KD_DEVICE void add(const PartialRow& other, float factor = 1.f, float lag = 0.f) {
    const Denominator own = denominator, theirs = other.denominator;
    const float maximum = theirs.maximum - own.maximum > lag ? theirs.maximum : own.maximum;
    const auto weight = [&](float logit) { return fast_exp2((logit - shift_of(maximum)) * kLog2e); };
    // A weight that underflows is still above zero, so it leaves an infinity as it is.
    const auto weighted = [](float value, float by) { return is_finite(value) ? value * by : value; };
    const float kept = weight(own.maximum), added = weight(theirs.maximum);
    KD_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = weighted(values[i], kept) + weighted(other.values[i], added * factor);
    denominator = {maximum, fma(own.sum, kept, theirs.sum * added)};
  }
};

// For the rows of an Accumulator of Scores. With kNaturalUnits scores and maxima are logits, which may be so
// large that any factor overflows them. Otherwise a score times `scale` is a power of two, as are the maxima.
template <class Scores, bool kNaturalUnits = true>
struct OnlineSoftmax {
  static constexpr int kSlots = Scores::kSlots;
  float maximum[kSlots];
  float sum[kSlots];  // This lane's part of the row's sum.

  KD_DEVICE void reset() {
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) maximum[slot] = -infinity(), sum[slot] = 0.f;
  }
  // Starts a row with a logit that has no value. One lane of the row `counts` it.
  KD_DEVICE void seed(int slot, float logit, bool counts) {
    maximum[slot] = logit * (kNaturalUnits ? 1.f : kLog2e);
    sum[slot] = counts;
  }

  // Turns scores into unnormalised probabilities, and rescales the output so far, if there is any.
  template <class... Output>
  KD_DEVICE void update(float scale, Scores& scores, Output&... output) {
    update_with([](int) { return kMaxLag; }, scale, scores, output...);
  }

  // The same, with the probabilities as an operand, which `modify` may change once they are summed. It needs
  // more registers, but spares the search for the maxima: it takes the old ones, and starts again only where
  // a sum shows that one was too low.
  template <class Operand, class Output, class Modify>
  KD_DEVICE void update_speculatively(float scale, Scores& scores, Operand& probabilities, Output& output,
                                      Modify modify) {
    Scores guessed = scores;
    float added[kSlots] = {};
    // A row that has seen no score yet has no maximum, and can take only masked ones.
    const auto too_large = [&](int slot) {
      return !(added[slot] <= (maximum[slot] == -infinity() ? 0 : 1 << int(kMaxLag)));
    };
    bool outgrown = false;
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      added[slot] = exponentiate(scale, guessed, slot, max(maximum[slot], -0x1.fffffep127f));
      outgrown |= too_large(slot);
    }
    modify(guessed);
    probabilities = convert<typename Operand::Element>(guessed);
    if (wave_any(outgrown)) {
      update_with([&](int slot) { return row_max(too_large(slot)) > 0.f ? 0.f : infinity(); }, scale, scores,
                  output);
      modify(scores);
      probabilities = convert<typename Operand::Element>(scores);
      return;
    }
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) sum[slot] += added[slot];
  }

  // All lanes must call it.
  KD_DEVICE Denominator denominator(int slot) const {
    return {maximum[slot] * (kNaturalUnits ? 1.f : kLn2),
            Scores::Unit::row_reduce(sum[slot], [](float a, float b) { return a + b; })};
  }

  // In powers of two, a maximum is a rounded product. Beyond 2^24 it may be so far off that the probabilities
  // leave their range.
  KD_DEVICE bool is_coarse(int slot) const {
    return !kNaturalUnits && abs(shift_of(maximum[slot])) > 0x1p24f;
  }

 private:
  static KD_DEVICE float exponent(float scale, float score, float shift) {
    return kNaturalUnits ? (score - shift) * kLog2e : fma(score, scale, -shift);
  }
  static KD_DEVICE float row_max(float x) {
    return Scores::Unit::row_reduce(x, [](float a, float b) { return max(a, b); });
  }

  // Gives this lane's sum.
  static KD_DEVICE float exponentiate(float scale, Scores& scores, int slot, float shift) {
    float added = -0.f;
    KD_UNROLL
    for (int i = 0; i < Scores::kPerRow; ++i)
      added += scores.at(slot, i) = fast_exp2(exponent(scale, scores.at(slot, i), shift));
    return added;
  }

  // A maximum moves if it lags by more than lag_of(slot). Each row decides for itself, so that its bits do
  // not depend on its neighbours.
  template <class Lag, class... Output>
  KD_DEVICE void update_with(Lag lag_of, float scale, Scores& scores, Output&... output) {
    float highest[kSlots], lag[kSlots], factors[kSlots];
    bool outgrown = false;
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      highest[slot] = scores.fold_row(slot, -infinity(), [](float a, float b) { return max(a, b); });
      lag[slot] = lag_of(slot), factors[slot] = 1.f;
      outgrown |= exponent(scale, highest[slot], maximum[slot]) > lag[slot];
    }
    outgrown = wave_any(outgrown);
    if (outgrown) {
      KD_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const float score = row_max(highest[slot]);
        const bool moves = exponent(scale, score, maximum[slot]) > lag[slot];
        const float raised = moves ? (kNaturalUnits ? score : score * scale) : maximum[slot];
        factors[slot] = fast_exp2((maximum[slot] - shift_of(raised)) * (kNaturalUnits ? kLog2e : 1.f));
        sum[slot] *= factors[slot];
        maximum[slot] = raised;
      }
    }
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot)
      sum[slot] += exponentiate(scale, scores, slot, shift_of(maximum[slot]));
    if (!outgrown) return;  // In the branch above, rescaling would take more registers.
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) (output.scale_row(slot, factors[slot]), ...);
  }
};

}  // namespace kd
