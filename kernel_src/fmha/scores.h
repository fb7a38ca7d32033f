// From the products Q K^T to the scores that the softmax takes: softcap, bias, ALiBi, the user's functions
// and the masks. Each function works on one strip: Unit::kM rows by kTiles fragments of keys.
//
// With kNaturalUnits a score is the logit itself. Otherwise the logit is a positive multiple of it, and the
// softmax folds that factor into its own multiply.
#pragma once

#include "fmha/work.h"

// Generated: score_mod and mask_mod, which do nothing unless the config has its own.
#include "fmha/mods.h"

namespace kd::fmha {

constexpr bool kAdditiveBias = kHasBias && !kSame<Bias, u8>;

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
  return fma(fast_rcp(fast_exp2(exponent) + 1.f), -2.f, 1.f);
}

template <class T>
KD_DEVICE float bias_value(T value) {
  if constexpr (kSame<T, u8>) {
    return value;
  } else {
    return to_float(value);
  }
}

template <int kTiles>
KD_DEVICE void modify_scores(const Params& p, const Work& work, int first_row, int first_key,
                             Fragment (&strip)[kTiles]) {
  if constexpr (kNaturalUnits || kSoftcap || kAlibi || kHasBias || kMaskMod) {
    const int lane_key = first_key + Unit::column(0);
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot) {
      const Row row = row_at(p, work, first_row + Unit::row(slot));
      const float distance = float(diagonal(p, work, row.token) - lane_key);
      const i64 slope_at = work.batch * p.slopes_strides[kBatch] + row.head * p.slopes_strides[kHead];
      const float slope = kAlibi ? load_number(p.slopes, p.float_slopes, slope_at) * p.slope_factor : 0.f;
      const Bias* bias = p.bias + work.batch * p.bias_strides[kBatch] + row.head * p.bias_strides[kHead] +
                         min(row.token, p.last_bias_row) * p.bias_strides[kToken];

      for_each_in_row(strip, slot, [&](float& score, int step) {
        const int key = lane_key + step;
        const float term =
            kHasBias ? bias_value(bias[clamp(key, 0, p.last_bias_key) * p.bias_strides[kColumn]]) : 0.f;
        if (kSoftcap) score = tanh_of_exponent(score * p.softcap_exponent);
        if (kNaturalUnits) score *= p.to_logit;
        if (kAdditiveBias) score += term;
        if (kAlibi) score = fma(-slope, abs(distance - float(step)), score);
        score = score_mod(score, work.batch, row.head, row.token, key);
        const bool hidden = kHasBias && !kAdditiveBias && term == 0.f;
        if (hidden || !mask_mod(work.batch, row.head, row.token, key)) score = -infinity();
      });
    }
  }
}

// Hides the keys outside each row's window or sequence. A tile within `unmasked` costs two comparisons.
template <int kTiles>
KD_DEVICE void mask_edges(const Params& p, const Work& work, int first_row, int first_key, Range unmasked,
                          Fragment (&strip)[kTiles]) {
  const int lane_key = first_key + Unit::column(0);
  const auto keys_of = [&](int row) { return visible_keys(p, work, token_of(p, first_row + row)); };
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
