// Attention without tiles, for the rare rows that tiles get wrong.
//
// A matrix product multiplies a hidden value by zero, which keeps a NaN or an infinity. And the softmax folds
// the scale into its exponent, which fails for scores beyond 2^24. Both leave a row that is not finite. A
// wave that has stored one does it again at the kernel's end, where the main loop's registers are free.
#pragma once

#include "arch/fp8.h"
#include "fmha/common/tensors.h"
#include "fmha/forward/epilogue.h"

namespace kd::fmha {

// The tiles of keys that a block took for its rows: the first key of one, and the way down to the others.
struct KeyTiles {
  int first_key, step, count;
};

// -inf where the key is hidden.
KD_DEVICE float logit_of(const Problem& p, const Work& work, const Row& row, int key) {
  const Element* query = in_global(p.q) + offset_of(p.q_strides, work, row);
  const Stored* own = key_tile(p, work, key).row(0);
  float score = 0.f;
  KD_NO_UNROLL
  for (int i = 0; i < kHeadQ; ++i, query += p.q_strides[kColumn], own += p.k_strides[kColumn])
    score = fma(to_float(*query), to_float(*own), score);
  score = (kSoftcap ? tanh_of_exponent(score * softcap_exponent(p, work)) : score) * to_logit(p, work);
  float term = 1.f;
  if constexpr (kHasBias) term = bias_at(p, bias_row(p, work, row), key);
  if (kAdditiveBias) score = term == -infinity() ? term : score + term;
  if (kAlibi) score = fma(-slope_of(p, work, row), abs(float(diagonal(p, work, row.token) - key)), score);
  score = score_mod(p, score, work.batch, row.head, row.token, key);
  if (!mask_mod(p, work.batch, row.head, row.token, key)) score = -infinity();
  if (mask_mod_fault(p, work.batch, row.head, row.token, key)) score = not_a_number();
  return kBooleanBias && term == 0.f ? -infinity() : score;
}

// A wave holds a row, whose columns its lanes take in turn.
constexpr int kOwnColumns = (kDimV + kWaveSize - 1) / kWaveSize;
KD_DEVICE int own_column(int i) { return i * kWaveSize + lane_id(); }

// Up to kWaveSize keys, whose scores the lanes find side by side.
KD_DEVICE void add_keys(const Problem& p, const Work& work, const Row& row, int first_key, int keys,
                        PartialRow<kOwnColumns>& sums) {
  const float own = lane_id() < keys ? logit_of(p, work, row, first_key + lane_id()) : -infinity();
  KD_NO_UNROLL
  for (int lane = 0; lane < keys; ++lane) {
    PartialRow<kOwnColumns> key = {{}, {shuffle(own, lane), 1.f}};
    if (key.denominator.maximum == -infinity()) continue;
    const Stored* value = value_tile<false, false>(p, work, first_key + lane).row(0);
    const bool kept = is_kept(p, dropout_mask(p, work.batch, row.head).moved(row.token, first_key + lane));
    KD_UNROLL
    for (int i = 0; i < kOwnColumns; ++i) {
      if (kept && own_column(i) < kHeadV)
        key.values[i] = to_float(value[own_column(i) * p.v_strides[kColumn]]);
    }
    sums.add(key, dropout_factor(p) * value_scale(p, work), kMaxLag * kLn2);
  }
}

KD_DEVICE void recompute_row(const Problem& p, const Work& work, const Row& row, KeyTiles tiles,
                             Range columns) {
  const Destination to = {p, work, row};
  const i64 stride = p.out_strides[kColumn];
  bool finite = true;
  KD_NO_UNROLL
  for (int column = lane_id(); column < columns.end; column += kWaveSize) {
    if (columns.begin && column < columns.begin) continue;
    finite &= is_finite(to.is_part() ? to.part()[column] : to_float(to.out()[column * stride]));
  }
  if (!wave_any(!finite)) return;

  const Range visible = visible_keys(p, work, row.token);
  PartialRow<kOwnColumns> sums = {{}, {-infinity(), 0.f}};
  Denominator& denominator = sums.denominator;
  if (has_sink(p, work)) denominator = {sink_of(p, row), 1.f};
  KD_NO_UNROLL  // Nothing mends a NaN, so that ends the loop.
  for (int tile = 0; tile < tiles.count && denominator.sum == denominator.sum; ++tile) {
    const int start = tiles.first_key - tile * tiles.step, end = min(start + kBlockN, visible.end);
    KD_NO_UNROLL
    for (int key = max(start, visible.begin); key < end; key += kWaveSize)
      add_keys(p, work, row, key, min(end - key, kWaveSize), sums);
  }

  KD_UNROLL
  for (int i = 0; i < kOwnColumns && own_column(i) < columns.end; ++i) {
    if (columns.begin && own_column(i) < columns.begin) continue;
    const float value = sums.values[i] * denominator.reciprocal();
    if (to.is_part()) to.part()[own_column(i)] = value;
    if (!to.is_part()) to.out()[own_column(i) * stride] = from_float<Element>(value);
  }
  if (columns.begin + lane_id() == 0) to.set_denominator(denominator);
}

// By the whole wave that stored these rows and columns of the work.
KD_DEVICE void recompute(const Problem& p, const Work& work, int first_row, int rows, KeyTiles tiles,
                         Range columns = {0, kHeadV}) {
  sync_wave();
  const int end = is_sound(work) ? min(first_row + rows, row_count(p, work)) : 0;
  KD_NO_UNROLL
  for (int row = max(first_row, 0); row < end; ++row)
    recompute_row(p, work, row_at(p, work, row), tiles, columns);
}

}  // namespace kd::fmha
