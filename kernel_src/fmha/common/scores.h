// From the products Q K^T to the scores that the softmax takes: softcap, bias, ALiBi, the user's functions
// and the masks. Each function works on an Accumulator whose rows start at `first_row`.
//
// With kNaturalUnits a score is the logit itself. Otherwise the logit is a positive multiple of it, and the
// softmax folds that factor into its own multiply.
#pragma once

#include "fmha/common/mask_mod.h"
#include "fmha/common/score_mod.h"
#include "fmha/common/work.h"
#include "tile/registers.h"

namespace kd::fmha {

constexpr bool kBooleanBias = kHasBias && kSame<Bias, u8>, kAdditiveBias = kHasBias && !kBooleanBias;

// tanh(x), given 2 x log2(e). The hardware's own tanh has 11 bits, too few once multiplied by the cap.
KD_DEVICE float tanh_of_exponent(float exponent) {
  const float far = fma(fast_rcp(fast_exp2(exponent) + 1.f), -2.f, 1.f);
  if (!kWideSoftcap) return far;
  // That error is absolute. Under a wide cap all scores are near 0, where the series keeps it relative.
  const float x = exponent * (0.5f * kLn2), y = x * x;
  const float series = fma(fma(fma(62 / 2835.f, y, -17 / 315.f), y, 2 / 15.f), y, -1 / 3.f);
  return abs(x) < 0.25f ? fma(x * y, series, x) : far;
}

// The host's factors leave out a scale that is on the device.
KD_DEVICE float with_scale(const Problem& p, float factor) {
  return kDeviceScale ? factor * read_scalar<float>(in_global(p.scale)) : factor;
}

// The scales of an fp8 cache are not applied to its values, but to the products of those. A choice between
// the number and the tensor would become a flat load on AMD, so the number is 1 beside a tensor.
KD_DEVICE float key_scale(const Problem& p, const Work& work) {
  if constexpr (!kFp8Cache) return 1.f;
  const auto& own = static_cast<const WithScales&>(static_cast<const Sequences&>(p));
  return own.k_scale * (own.k_scales ? in_global(own.k_scales)[kv_head(p, work) * own.k_scales_stride] : 1.f);
}
KD_DEVICE float value_scale(const Problem& p, const Work& work) {
  if constexpr (!kFp8Cache) return 1.f;
  const auto& own = static_cast<const WithScales&>(static_cast<const Sequences&>(p));
  return own.v_scale * (own.v_scales ? in_global(own.v_scales)[kv_head(p, work) * own.v_scales_stride] : 1.f);
}

KD_DEVICE float softcap_exponent(const Problem& p, const Work& work) {
  return with_scale(p, p.softcap_exponent) * key_scale(p, work);
}
KD_DEVICE float to_logit(const Problem& p, const Work& work) {
  return kSoftcap ? p.to_logit : with_scale(p, p.to_logit) * key_scale(p, work);
}

KD_DEVICE float bias_value(u8 seen) { return seen ? 1.f : 0.f; }
template <class T>
KD_DEVICE float bias_value(T term) {
  return to_float(term);
}

// Outside the bias, where no score counts, an element on its edge serves.
KD_DEVICE const Bias* bias_row(const Problem& p, const Work& work, const Row& row) {
  return in_global(p.bias) + work.batch * p.bias_strides[kBatch] + row.head * p.bias_strides[kHead] +
         min(u32(row.token), u32(p.last_bias_row)) * p.bias_strides[kToken];
}
KD_DEVICE float bias_at(const Problem& p, const Bias* row, int key) {
  return bias_value(row[clamp(key, 0, p.last_bias_key) * p.bias_strides[kColumn]]);
}

// Element `index` of a tensor that is either float or Element.
KD_DEVICE float load_number(const void* numbers, bool is_float, i64 index) {
  numbers = in_global(numbers);
  return is_float ? static_cast<const float*>(numbers)[index]
                  : to_float(static_cast<const Element*>(numbers)[index]);
}
KD_DEVICE float slope_of(const Problem& p, const Work& work, const Row& row) {
  const i64 at = work.batch * p.slopes_strides[kBatch] + row.head * p.slopes_strides[kHead];
  return load_number(p.slopes, p.float_slopes, at);
}

// A sink is a key that comes before all others, and has no value.
KD_DEVICE bool has_sink(const Problem& p, const Work& work) {
  return p.sinks && (!kCanSplit || work.split == 0);
}
KD_DEVICE float sink_of(const Problem& p, const Row& row) {
  return load_number(p.sinks, p.float_sinks, row.head * p.sinks_stride);
}

// Calls visit(score, element of the bias).
template <class Scores, class Visit>
KD_DEVICE void for_each_with_bias(const Problem& p, const Work& work, int first_row, int first_key,
                                  Scores& scores, Visit visit) {
  constexpr int kRun = Scores::kRun;
  const int lane_key = first_key + Scores::first_column();
  const auto row_of = [&](int r) { return bias_row(p, work, row_at(p, work, first_row + r)); };
  const bool inside = first_key >= 0 && first_key + Scores::kColumns - 1 <= p.last_bias_key;
  if (inside && p.bias_aligned && first_key % kRun == 0) {
    Vec<Bias, kRun> run;
    scores.for_each(row_of, [&](float& score, int step, const Bias* row) {
      if (step % kRun == 0) run = load<decltype(run)>(row + lane_key + step);
      visit(score, bias_value(run[step % kRun]));
    });
    sync_wave();  // Else the compiler joins the branches' loads, and holds an address for each score.
  } else {
    scores.for_each(row_of, [&](float& score, int step, const Bias* row) {
      visit(score, bias_at(p, row, lane_key + step));
    });
  }
}

// As `for_each`. What a mod reads for a key serves all rows at once, and need not be held for later ones.
template <class Scores, class OfRow, class Visit>
KD_DEVICE void for_each_by_key(Scores& scores, OfRow of_row, Visit visit) {
  scores.for_each(of_row, visit);
}
template <int kHeight, int kWidth, int kSize, class OfRow, class Visit>
KD_DEVICE void for_each_by_key(Accumulator<kHeight, kWidth, kSize>& scores, OfRow of_row, Visit visit) {
  using Scores = Accumulator<kHeight, kWidth, kSize>;
  if constexpr (!kModsRead) {
    scores.for_each(of_row, visit);
  } else {
    KD_UNROLL
    for (int i = 0; i < Scores::kPerRow; ++i) {
      KD_UNROLL
      for (int slot = 0; slot < Scores::kSlots; ++slot)
        visit(scores.at(slot, i), Scores::step(i), of_row(Scores::row(slot)));
    }
  }
}

// The backward pass looks at the scores where a step has a derivative of its own.
enum Stage { kAfterSoftcap, kBeforeScoreMod };
struct Unwatched {
  KD_DEVICE void operator()(Stage) const {}
};

template <class Scores, class Watch>
KD_DEVICE void modify_scores(const Problem& p, const Work& work, int first_row, int first_key, Scores& scores,
                             Watch watch) {
  const int lane_key = first_key + Scores::first_column();
  const auto row_of = [&](int r) { return row_at(p, work, first_row + r); };
  if constexpr (kSoftcap) {
    const float factor = softcap_exponent(p, work);
    scores.map([&](float score, int, int) { return tanh_of_exponent(score * factor); });
  }
  watch(kAfterSoftcap);
  if constexpr (kNaturalUnits) {
    const float factor = to_logit(p, work);
    scores.map([&](float score, int, int) { return score * factor; });
  }
  if constexpr (kAdditiveBias)
    for_each_with_bias(p, work, first_row, first_key, scores,
                       [](float& score, float term) { score += term; });
  if constexpr (kAlibi) {
    const auto slope_and_distance = [&](int r) {
      const float distance = float(diagonal(p, work, row_of(r).token) - lane_key);
      return Vec<float, 2>{{slope_of(p, work, row_of(r)) * p.slope_factor, distance}};
    };
    scores.for_each(slope_and_distance, [](float& score, int step, const Vec<float, 2>& own) {
      score = fma(-own[0], abs(own[1] - float(step)), score);
    });
  }
  watch(kBeforeScoreMod);
  scores.for_each(row_of, [&](float& score, int step, const Row& row) {
    score = score_mod(p, score, work.batch, row.head, row.token, lane_key + step);
  });
  if (work.masking == kShowsAll) return;
  for_each_by_key(scores, row_of, [&](float& score, int step, const Row& row) {
    score = mask_mod(p, work.batch, row.head, row.token, lane_key + step) ? score : -infinity();
  });
  if (kModsRead && work.masking == kMayFault) {
    const int key = pinned(lane_key);  // Else the pass above keeps its indices for this one.
    for_each_by_key(scores, row_of, [&](float& score, int step, const Row& row) {
      score = mask_mod_fault(p, work.batch, row.head, row.token, key + step) ? not_a_number() : score;
    });
  }
  if constexpr (kBooleanBias) {
    for_each_with_bias(p, work, first_row, first_key, scores,
                       [](float& score, float seen) { score = seen != 0.f ? score : -infinity(); });
  }
}

// Modifies the products, and hides the keys outside each row's window or sequence. All rows see the keys
// `unmasked`, so there a mask costs two comparisons.
template <class Scores, class Watch = Unwatched>
KD_DEVICE void make_scores(const Problem& p, const Work& work, int first_row, int first_key, Range unmasked,
                           Scores& scores, Watch watch = {}) {
  modify_scores(p, work, first_row, first_key, scores, watch);
  const int lane_key = first_key + Scores::first_column();
  // Unless pinned, the ranges are hoisted out of the main loop, which has no registers for them.
  const auto keys_of = [&](int r) { return visible_keys(p, work, token_of(p, pinned(first_row) + r)); };
  if (first_key + Scores::kColumns > unmasked.end) {
    scores.for_each(
        [&](int r) { return keys_of(r).end - lane_key; },
        [](float& score, int step, int end) { score = is_below(step, end) ? score : -infinity(); });
  }
  if (first_key < unmasked.begin) {
    scores.for_each(
        [&](int r) { return keys_of(r).begin - lane_key; },
        [](float& score, int step, int begin) { score = is_below(step, begin) ? -infinity() : score; });
  }
}

}  // namespace kd::fmha
