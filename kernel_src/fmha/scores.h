// From the products Q K^T to the scores that the softmax takes: softcap, bias, ALiBi, the user's functions
// and the masks. Each function works on one strip: Unit::kM rows by kTiles fragments of keys.
//
// With kNaturalUnits a score is the logit itself. Otherwise the logit is a positive multiple of it, and the
// softmax folds that factor into its own multiply.
#pragma once

#include "arch/hints.h"
#include "fmha/work.h"

// Generated: score_mod and mask_mod, which do nothing unless the config has its own.
#include "fmha/mods.h"

namespace kd::fmha {

constexpr bool kBooleanBias = kHasBias && kSame<Bias, u8>, kAdditiveBias = kHasBias && !kBooleanBias;

// Calls visit(score, step) for this lane's scores in row `slot`; the key is `step` beyond the lane's first.
template <int kTiles, class Visit>
KD_DEVICE void for_each_in_row(Fragment (&strip)[kTiles], int slot, Visit visit) {
  KD_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    KD_UNROLL
    for (int e = 0; e < Unit::kValues; ++e) {
      if (Unit::slot(e) == slot) visit(strip[tile][e], tile * Unit::kN + Unit::column_step(e));
    }
  }
}

template <int kTiles, int kSteps>
KD_DEVICE void to_operands(const Fragment (&strip)[kTiles], Unit::A (&operands)[kSteps]) {
  constexpr int kStepsPerTile = kSteps / kTiles;
  KD_UNROLL
  for (int step = 0; step < kSteps; ++step)
    operands[step] = Unit::as_operand(strip[step / kStepsPerTile], step % kStepsPerTile);
}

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
KD_DEVICE float with_scale(const Params& p, float factor) {
  return kDeviceScale ? factor * read_scalar<float>(in_global(p.scale)) : factor;
}
KD_DEVICE float softcap_exponent(const Params& p) { return with_scale(p, p.softcap_exponent); }
KD_DEVICE float to_logit(const Params& p) { return kSoftcap ? p.to_logit : with_scale(p, p.to_logit); }

KD_DEVICE float bias_value(u8 seen) { return seen ? 1.f : 0.f; }
template <class T>
KD_DEVICE float bias_value(T term) {
  return to_float(term);
}

// Outside the bias, where no score counts, an element on its edge serves.
KD_DEVICE const Bias* bias_row(const Params& p, const Work& work, const Row& row) {
  return in_global(p.bias) + work.batch * p.bias_strides[kBatch] + row.head * p.bias_strides[kHead] +
         min(u32(row.token), u32(p.last_bias_row)) * p.bias_strides[kToken];
}
KD_DEVICE float bias_at(const Params& p, const Bias* row, int key) {
  return bias_value(row[clamp(key, 0, p.last_bias_key) * p.bias_strides[kColumn]]);
}

KD_DEVICE float slope_of(const Params& p, const Work& work, const Row& row) {
  const i64 at = work.batch * p.slopes_strides[kBatch] + row.head * p.slopes_strides[kHead];
  return load_number(p.slopes, p.float_slopes, at);
}

// Calls visit(score, element of the bias).
template <int kTiles, class Visit>
KD_DEVICE void for_each_with_bias(const Params& p, const Work& work, int first_row, int first_key,
                                  Fragment (&strip)[kTiles], Visit visit) {
  const int lane_key = first_key + Unit::column(0);
  const auto row_of = [&](int slot) {
    return bias_row(p, work, row_at(p, work, first_row + Unit::row(slot)));
  };
  const bool inside = first_key >= 0 && first_key + kTiles * Unit::kN - 1 <= p.last_bias_key;
  if (inside && p.bias_aligned && first_key % Unit::kRun == 0) {
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      const Bias* own = row_of(slot) + lane_key;
      Vec<Bias, Unit::kRun> run;
      for_each_in_row(strip, slot, [&](float& score, int step) {
        if (step % Unit::kRun == 0) run = load<decltype(run)>(own + step);
        visit(score, bias_value(run[step % Unit::kRun]));
      });
    }
    sync_wave();  // Else the compiler joins the branches' loads, and holds an address for each score.
  } else {
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      const Bias* row = row_of(slot);
      for_each_in_row(strip, slot,
                      [&](float& score, int step) { visit(score, bias_at(p, row, lane_key + step)); });
    }
  }
}

template <int kTiles>
KD_DEVICE void modify_scores(const Params& p, const Work& work, int first_row, int first_key,
                             Fragment (&strip)[kTiles]) {
  const int lane_key = first_key + Unit::column(0);
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    for_each_in_row(strip, slot, [&](float& score, int) {
      if (kSoftcap) score = tanh_of_exponent(score * softcap_exponent(p));
      if (kNaturalUnits) score *= to_logit(p);
    });
  }
  if constexpr (kAdditiveBias) {
    for_each_with_bias(p, work, first_row, first_key, strip, [](float& score, float term) { score += term; });
  }
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    const Row row = row_at(p, work, first_row + Unit::row(slot));
    if constexpr (kAlibi) {
      const float slope = slope_of(p, work, row) * p.slope_factor;
      const float distance = float(diagonal(p, work, row.token) - lane_key);
      for_each_in_row(strip, slot, [&](float& score, int step) {
        score = fma(-slope, abs(distance - float(step)), score);
      });
    }
    for_each_in_row(strip, slot, [&](float& score, int step) {
      score = score_mod(score, work.batch, row.head, row.token, lane_key + step);
      if (!mask_mod(work.batch, row.head, row.token, lane_key + step)) score = -infinity();
    });
  }
  if constexpr (kBooleanBias) {
    for_each_with_bias(p, work, first_row, first_key, strip,
                       [](float& score, float seen) { score = seen != 0.f ? score : -infinity(); });
  }
}

// Hides the keys outside each row's window or sequence. A tile within `unmasked` costs two comparisons.
template <int kTiles>
KD_DEVICE void mask_edges(const Params& p, const Work& work, int first_row, int first_key, Range unmasked,
                          Fragment (&strip)[kTiles]) {
  const int lane_key = first_key + Unit::column(0);
  // Unless pinned, the ranges are hoisted out of the main loop, which has no registers for them.
  const auto keys_of = [&](int row) { return visible_keys(p, work, token_of(p, pinned(first_row) + row)); };
  if (first_key + kTiles * Unit::kN > unmasked.end) {
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      const int end = keys_of(Unit::row(slot)).end - lane_key;
      for_each_in_row(strip, slot, [&](float& score, int step) { score = step < end ? score : -infinity(); });
    }
  }
  if (first_key < unmasked.begin) {
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      const int begin = keys_of(Unit::row(slot)).begin - lane_key;
      for_each_in_row(strip, slot,
                      [&](float& score, int step) { score = step >= begin ? score : -infinity(); });
    }
  }
}

// Turns a strip of products into scores. All its rows see the keys `unmasked`.
template <int kTiles>
KD_DEVICE void make_scores(const Params& p, const Work& work, int first_row, int first_key, Range unmasked,
                           Fragment (&strip)[kTiles]) {
  modify_scores(p, work, first_row, first_key, strip);
  mask_edges(p, work, first_row, first_key, unmasked, strip);
}

}  // namespace kd::fmha
