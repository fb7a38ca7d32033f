// The online softmax of one strip of rows.
#pragma once

#include "fmha/scores.h"
#include "fmha/total.h"

namespace kd::fmha {

// A row's top may lag its true maximum by this many powers of two. So after the first tile the top seldom
// moves, and the output is seldom rescaled. P stays far inside fp16's range.
constexpr float kTopLag = 8.f;
constexpr float kLowest = -0x1.fffffep127f;

// A sink is a key that comes before all others, and has no value.
KD_DEVICE bool has_sink(const Params& p, const Work& work) {
  return p.sinks && (!kCanSplit || work.split == 0);
}
KD_DEVICE float sink_of(const Params& p, const Row& row) {
  return load_number(p.sinks, p.float_sinks, row.head * p.sinks_stride);
}

// What the output must be multiplied by, because tops have moved.
struct Correction {
  bool needed;  // The same in all lanes.
  float factor[Unit::kRows];

  template <int kTiles>
  KD_DEVICE void apply(Fragment (&output)[kTiles]) const {
    if (!needed) return;
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      for_each_in_row(output, slot, [&](float& value, int) { value *= factor[slot]; });
    }
  }
};

struct Softmax {
  // A top is a logit with kNaturalUnits, because a bias may be so large that any factor overflows it.
  // Otherwise it is in powers of two.
  static constexpr float kTopToExponent = kNaturalUnits ? kLog2e : 1.f;

  float top[Unit::kRows];
  float sum[Unit::kRows];  // This lane's part of the row's sum.

  KD_DEVICE void start(const Params& p, const Work& work, int first_row) {
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      top[slot] = -infinity();
      sum[slot] = 0.f;
      if (has_sink(p, work)) {
        top[slot] = sink_of(p, row_at(p, work, first_row + Unit::row(slot))) * (kLog2e / kTopToExponent);
        sum[slot] = pinned(Unit::column(0)) == 0;  // Else it is hoisted, and takes a register.
      }
    }
  }

  // Turns a strip of scores into unnormalised probabilities.
  template <int kTiles>
  KD_DEVICE Correction update(const Params& p, Fragment (&strip)[kTiles]) {
    return update(p, strip, [](int) { return kTopLag; });
  }

  // The same, with the probabilities as operands. It needs more registers, but spares the search for the
  // maxima: it trusts the tops, and starts again only where a sum shows that one was too low.
  template <int kTiles, int kSumTiles>
  KD_DEVICE void update_hopefully(const Params& p, Fragment (&strip)[kTiles], Unit::A (&weights)[kTiles],
                                  Fragment (&output)[kSumTiles]) {
    Fragment hoped[kTiles];
    float added[Unit::kRows];
    bool outgrown = false;
    KD_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) hoped[tile] = strip[tile];
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      added[slot] = exponentiate(p, hoped, slot, max(top[slot], kLowest));
      outgrown |= too_large(slot, added[slot]);
    }
    to_operands(hoped, weights);
    if (wave_any(outgrown)) {
      const auto lag = [&](int slot) {
        return row_max(too_large(slot, added[slot])) > 0.f ? 0.f : infinity();
      };
      update(p, strip, lag).apply(output);
      return to_operands(strip, weights);
    }
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) sum[slot] += added[slot];
  }

  // All lanes must call it.
  KD_DEVICE Total total(int slot) const {
    return {top[slot] * (kNaturalUnits ? 1.f : kLn2),
            Unit::row_reduce(sum[slot], [](float a, float b) { return a + b; })};
  }

  // In powers of two, a top is a rounded product. Beyond 2^24 it may be so far off that P leaves its range.
  KD_DEVICE bool is_coarse(int slot) const { return !kNaturalUnits && abs(finite(top[slot])) > 0x1p24f; }

 private:
  static KD_DEVICE float finite(float top) { return top == -infinity() ? 0.f : top; }

  static KD_DEVICE float exponent(const Params& p, float score, float top) {
    return kNaturalUnits ? (score - top) * kLog2e : fma(score, p.to_exponent, -top);
  }

  // A row that has seen no key yet has no top, and can take only masked keys.
  KD_DEVICE bool too_large(int slot, float added) const {
    return !(added <= (top[slot] == -infinity() ? 0 : 1 << int(kTopLag)));
  }

  static KD_DEVICE float row_max(float x) {
    return Unit::row_reduce(x, [](float a, float b) { return max(a, b); });
  }

  // Gives this lane's sum.
  template <int kTiles>
  static KD_DEVICE float exponentiate(const Params& p, Fragment (&strip)[kTiles], int slot, float top) {
    float added = -0.f;
    for_each_in_row(strip, slot,
                    [&](float& score, int) { added += score = fast_exp2(exponent(p, score, top)); });
    return added;
  }

  // A top moves if it lags by more than lag_of(slot). Each row decides for itself, so that its bits do not
  // depend on its neighbours.
  template <int kTiles, class Lag>
  KD_DEVICE Correction update(const Params& p, Fragment (&strip)[kTiles], Lag lag_of) {
    float highest[Unit::kRows], lag[Unit::kRows];
    bool outgrown = false;
    Correction correction;
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      highest[slot] = -infinity();
      for_each_in_row(strip, slot, [&](float& score, int) { highest[slot] = max(highest[slot], score); });
      lag[slot] = lag_of(slot);
      outgrown |= exponent(p, highest[slot], top[slot]) > lag[slot];
      correction.factor[slot] = 1.f;
    }
    correction.needed = wave_any(outgrown);
    if (correction.needed) {
      KD_UNROLL
      for (int slot = 0; slot < Unit::kRows; ++slot) {
        const float score = row_max(highest[slot]);
        const bool moves = exponent(p, score, top[slot]) > lag[slot];
        const float raised = moves ? (kNaturalUnits ? score : score * p.to_exponent) : top[slot];
        correction.factor[slot] = fast_exp2((top[slot] - finite(raised)) * kTopToExponent);
        sum[slot] *= correction.factor[slot];
        top[slot] = raised;
      }
    }
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot)
      sum[slot] += exponentiate(p, strip, slot, finite(top[slot]));
    return correction;
  }
};

}  // namespace kd::fmha
