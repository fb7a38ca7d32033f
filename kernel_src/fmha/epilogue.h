// Normalises a strip of the output and stores it, with its LSE.
//
// With kByClass, number 8 i + j of every 64 sums belongs to column 8 j + i: see hopper_staging.h.
#pragma once

#include "fmha/softmax.h"

namespace kd::fmha {

constexpr int kOutputTiles = kDimV / Unit::kN;
using OutputStrip = Fragment[kOutputTiles];

// Lane l of four neighbours ends up with word l of each of them.
KD_DEVICE void transpose_in_quad(Vec<u32, 4>& words) {
  const bool odd = lane_id() & 1, upper = lane_id() & 2;
  KD_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const u32 got = shuffle_xor<1>(odd ? words[i] : words[i + 1]);
    words[i] = odd ? got : words[i];
    words[i + 1] = odd ? words[i + 1] : got;
  }
  KD_UNROLL
  for (int i = 0; i < 2; ++i) {
    const u32 got = shuffle_xor<2>(upper ? words[i] : words[i + 2]);
    words[i] = upper ? got : words[i];
    words[i + 2] = upper ? words[i + 2] : got;
  }
}

// The column of the sum that is `step` beyond this lane's first.
template <bool kByClass>
KD_DEVICE int output_column(int step) {
  return kByClass ? (Unit::column(0) + step % 8) * 8 + step / 64 * 64 + step % 64 / 8
                  : Unit::column(0) + step;
}

// All lanes must call it, even those whose row is not `valid`.
template <bool kByClass, int kTiles>
KD_DEVICE void store_row(Element* row, i64 stride, bool valid, Fragment (&output)[kTiles], int slot,
                         float factor) {
  const auto word = [&](int tile, int e) {
    return pack2<Element>(output[tile][e] * factor, output[tile][e + 1] * factor);
  };
  if constexpr (kWideStores && kByClass) {
    KD_UNROLL
    for (int run = 0; run < kTiles / 2; ++run) {
      const int first = run / 2 * 4, e = 2 * slot + run % 2,
                column = output_column<true>(first * Unit::kN + run % 2);
      Vec<u32, 4> words;
      KD_UNROLL
      for (int i = 0; i < 4; ++i)
        words[i] = pack2<Element>(output[first + i][e] * factor, output[first + i][e + 4] * factor);
      if (valid && (kHeadV == kTiles * Unit::kN || column < kHeadV)) store(row + column, words);
    }
  } else if constexpr (kWideStores && Unit::kRun == 2) {
    // A lane's runs are 4 bytes, which would write half sectors. Its quad has 64 bytes in two fragments.
    KD_UNROLL
    for (int tile = 0; tile < kTiles; tile += 2) {
      const int e = 2 * slot, column = tile * Unit::kN + Unit::column(0) * 4;
      Vec<u32, 4> words = {{word(tile, e), word(tile, e + 4), word(tile + 1, e), word(tile + 1, e + 4)}};
      transpose_in_quad(words);
      if (valid && (kHeadV == kDimV || column < kHeadV)) store(row + column, words);
    }
  } else if constexpr (kWideStores && Unit::kRun > 2) {
    KD_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      KD_UNROLL
      for (int e = 0; e < Unit::kValues; e += Unit::kRun) {
        Vec<u32, (Unit::kRun + 1) / 2> words;
        KD_UNROLL
        for (int i = 0; i < Unit::kRun / 2; ++i) words[i] = word(tile, e + 2 * i);
        const int column = tile * Unit::kN + Unit::column(e);
        if (valid && (kHeadV == kDimV || column < kHeadV)) store(row + column, words);
      }
    }
  } else {
    for_each_in_row(output, slot, [&](float& value, int step) {
      const int column = output_column<kByClass>(step);
      if (valid && column < kHeadV)
        row[column * (kWideStores ? 1 : stride)] = from_float<Element>(value * factor);
    });
  }
}

// The sum is NaN where the row cannot be trusted.
KD_DEVICE Total checked_total(const Work& work, const Softmax& softmax, int slot) {
  const Total total = softmax.total(slot);
  return {total.top, is_sound(work) && !softmax.is_coarse(slot) ? total.sum : not_a_number()};
}

// False in some lane if a row of the strip needs recompute.h, and now and then for sound ones. A value that
// is not finite spoils its column in every row, and such a weight every column of its row.
template <int kTiles>
KD_DEVICE bool looks_right(const Softmax& softmax, Fragment (&output)[kTiles]) {
  float probe = 0.f, held = 0.f;
  bool coarse = false;
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    coarse |= softmax.is_coarse(slot);
    int count = 0;
    for_each_in_row(output, slot, [&](float& value, int) {
      if (count == 0) probe = fma(softmax.sum[slot], value, probe);
      if (slot == 0 && count % 2) probe = fma(held, value, probe);  // One instruction tests two values.
      held = value, ++count;
    });
  }
  return is_finite(probe) && !coarse;
}

template <bool kByClass, int kTiles>
KD_DEVICE void store_part(const Params& p, const Work& work, int first_row, const Softmax& softmax,
                          Fragment (&output)[kTiles]) {
  constexpr int kRun = kByClass ? 1 : Unit::kRun;
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    const Row row = row_at(p, work, first_row + Unit::row(slot));
    const Total total = checked_total(work, softmax, slot);
    if (!is_real(work, row)) continue;
    const i64 part = offset_of(p.part_strides, work, row) + work.split;
    if (Unit::column(0) == 0) store(p.part_totals + 2 * part, total);
    Vec<float, kRun> run;
    for_each_in_row(output, slot, [&](float& value, int step) {
      const int column = output_column<kByClass>(step + 1 - kRun);
      run[step % kRun] = value * total.reciprocal();
      if ((step + 1) % kRun == 0 && (kTiles == kOutputTiles || column < kDimV))
        store(p.parts + part * kDimV + column, run);
    });
  }
}

template <bool kByClass = false, int kTiles>
KD_DEVICE void store_output(const Params& p, const Work& work, int first_row, const Softmax& softmax,
                            Fragment (&output)[kTiles]) {
  if (kCanSplit && p.splits.value > 1) return store_part<kByClass>(p, work, first_row, softmax, output);
  KD_UNROLL
  for (int slot = 0; slot < Unit::kRows; ++slot) {
    const Row row = row_at(p, work, first_row + Unit::row(slot));
    const bool valid = is_real(work, row);
    const Total total = checked_total(work, softmax, slot);
    store_row<kByClass>(p.out + offset_of(p.out_strides, work, row), p.out_strides[kColumn], valid, output,
                        slot, total.reciprocal());
    if (p.lse && valid && Unit::column(0) == 0) p.lse[offset_of(p.lse_strides, work, row)] = total.lse();
  }
}

}  // namespace kd::fmha
