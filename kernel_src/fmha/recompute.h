// Attention without tiles, for the rare rows that tiles get wrong.
//
// A matrix product multiplies a hidden value by zero, which keeps a NaN or an infinity. And the softmax folds
// the scale into its exponent, which fails for scores beyond 2^24. Both leave a row that is not finite. A
// wave that has stored one does it again at the kernel's end, where the main loop's registers are free.
#pragma once

#include "fmha/softmax.h"
#include "fmha/sources.h"

namespace kd::fmha {

// The tiles of keys that a block took for a strip: the first key of one, and the way down to the others.
struct KeyTiles {
  int first_key, step, count;
};

// -inf where the key is hidden.
KD_DEVICE float logit_of(const Params& p, const Work& work, const Row& row, int key) {
  const Element* query = in_global(p.q) + offset_of(p.q_strides, work, row);
  const Element* own = keys_of<kHeadQ>(p, work, p.k, p.k_strides, false, key).row(0);
  float score = 0.f;
  KD_NO_UNROLL
  for (int i = 0; i < kHeadQ; ++i, query += p.q_strides[kColumn], own += p.k_strides[kColumn])
    score = fma(to_float(*query), to_float(*own), score);
  score = (kSoftcap ? tanh_of_exponent(score * softcap_exponent(p)) : score) * to_logit(p);
  float term = 1.f;
  if constexpr (kHasBias) term = bias_at(p, bias_row(p, work, row), key);
  if (kAdditiveBias) score = term == -infinity() ? term : score + term;
  if (kAlibi) score = fma(-slope_of(p, work, row), abs(float(diagonal(p, work, row.token) - key)), score);
  score = score_mod(score, work.batch, row.head, row.token, key);
  return mask_mod(work.batch, row.head, row.token, key) && (!kBooleanBias || term != 0.f) ? score
                                                                                          : -infinity();
}

// A row's online softmax, by a whole wave.
struct PlainRow {
  static constexpr int kColumns = ceil_div(kDimV, kWaveSize);
  float top, sum, values[kColumns];

  static KD_DEVICE int column(int i) { return i * kWaveSize + lane_id(); }

  // Up to kWaveSize keys, whose scores the lanes find side by side.
  KD_DEVICE void add(const Params& p, const Work& work, const Row& row, int first_key, int keys) {
    const float own = lane_id() < keys ? logit_of(p, work, row, first_key + lane_id()) : -infinity();
    KD_NO_UNROLL
    for (int lane = 0; lane < keys; ++lane) {
      const float logit = shuffle(own, lane);
      if (logit == -infinity()) continue;
      const float raised = logit - top > kTopLag * kLn2 ? logit : top;
      const float factor = weight_of(top, raised), weight = weight_of(logit, raised);
      const Element* value = keys_of<kHeadV>(p, work, p.v, p.v_strides, false, first_key + lane).row(0);
      top = raised;
      sum = fma(sum, factor, weight);
      KD_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        const float term = column(i) < kHeadV ? to_float(value[column(i) * p.v_strides[kColumn]]) : 0.f;
        values[i] = weighted(values[i], factor) + weighted(term, weight);
      }
    }
  }
};

// Where a row goes: into the output, or with split keys into a part.
struct StoredRow {
  float* part;
  Element* out;
  i64 stride;

  KD_DEVICE float get(int column) const { return part ? part[column] : to_float(out[column * stride]); }
  KD_DEVICE void set(int column, float value) const {
    if (part) {
      part[column] = value;
    } else {
      out[column * stride] = from_float<Element>(value);
    }
  }
};

KD_DEVICE void recompute_row(const Params& p, const Work& work, const Row& row, KeyTiles tiles) {
  const bool is_part = kCanSplit && p.splits.value > 1;
  const i64 part = offset_of(p.part_strides, work, row) + work.split;
  const StoredRow stored = {is_part ? in_global(p.parts) + part * kDimV : nullptr,
                            in_global(p.out) + offset_of(p.out_strides, work, row), p.out_strides[kColumn]};
  bool finite = true;
  KD_NO_UNROLL
  for (int column = lane_id(); column < kHeadV; column += kWaveSize) finite &= is_finite(stored.get(column));
  if (!wave_any(!finite)) return;

  const Range visible = visible_keys(p, work, row.token);
  PlainRow plain = {-infinity(), 0.f, {}};
  if (has_sink(p, work)) plain = {sink_of(p, row), 1.f, {}};
  KD_NO_UNROLL
  for (int tile = 0; tile < tiles.count && plain.sum == plain.sum; ++tile) {  // Nothing mends a NaN sum.
    const int start = tiles.first_key - tile * tiles.step, end = min(start + kBlockN, visible.end);
    KD_NO_UNROLL
    for (int key = max(start, visible.begin); key < end; key += kWaveSize)
      plain.add(p, work, row, key, min(end - key, kWaveSize));
  }

  const Total total = {plain.top, plain.sum};
  KD_UNROLL
  for (int i = 0; i < PlainRow::kColumns; ++i) {
    if (PlainRow::column(i) < kHeadV) stored.set(PlainRow::column(i), plain.values[i] * total.reciprocal());
  }
  if (lane_id() == 0 && is_part) store(in_global(p.part_totals) + 2 * part, total);
  if (lane_id() == 0 && !is_part && p.lse)
    in_global(p.lse)[offset_of(p.lse_strides, work, row)] = total.lse();
}

// By the whole wave that stored these rows of the work.
KD_DEVICE void recompute(const Params& p, const Work& work, int first_row, int rows, KeyTiles tiles) {
  sync_wave();
  const int end = is_sound(work) ? min(first_row + rows, row_count(p, work)) : 0;
  KD_NO_UNROLL
  for (int row = max(first_row, 0); row < end; ++row) recompute_row(p, work, row_at(p, work, row), tiles);
}

}  // namespace kd::fmha
