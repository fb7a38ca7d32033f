// The start and the end of a wave's softmax: the sinks, and the normalised output with its LSE.
#pragma once

#include "fmha/common/dropout.h"
#include "fmha/common/scores.h"
#include "tile/global.h"
#include "tile/softmax.h"

namespace kd::fmha {

template <class Scores>
using Softmax = OnlineSoftmax<Scores, kNaturalUnits>;

template <class Scores>
KD_DEVICE void start_softmax(const Problem& p, const Work& work, int first_row, Softmax<Scores>& softmax) {
  softmax.reset();
  if (!has_sink(p, work)) return;
  const bool counts = pinned(Scores::first_column()) == 0;  // Else it is hoisted, and takes a register.
  KD_UNROLL
  for (int slot = 0; slot < Scores::kSlots; ++slot)
    softmax.seed(slot, sink_of(p, row_at(p, work, first_row + Scores::row(slot))), counts);
}

// Where a row goes: into the output, or with split keys into a part.
struct Destination {
  const Problem& p;
  const Work& work;
  Row row;

  KD_DEVICE bool is_part() const { return kCanSplit && work.splits > 1; }
  KD_DEVICE i64 part_index() const {
    const int in_tile = (row.token - work.head) * rows_per_token(p) + row.head - work.first_row;
    return work.first_part + in_tile * work.splits + work.split;
  }
  KD_DEVICE float* part() const { return in_global(p.parts) + part_index() * kDimV; }
  KD_DEVICE Element* out() const { return in_global(p.out) + offset_of(p.out_strides, work, row); }

  KD_DEVICE void set_denominator(Denominator denominator) const {
    if (is_part()) return store(in_global(p.denominators) + 2 * part_index(), denominator);
    if (p.lse) in_global(p.lse)[offset_of(p.lse_strides, work, row)] = denominator.lse();
  }
};

// False in some lane if a row needs recompute.h, and now and then for sound ones. A value that is not finite
// spoils its column in every row, and such a weight every column of its row.
template <class Scores, class Output>
KD_DEVICE bool looks_right(const Softmax<Scores>& softmax, Output& output) {
  float probe = 0.f;
  bool coarse = false;
  KD_UNROLL
  for (int slot = 0; slot < Output::kSlots; ++slot) {
    coarse |= softmax.is_coarse(slot);
    probe = fma(softmax.sum[slot], output.at(slot, 0), probe);
  }
  KD_UNROLL
  for (int i = 0; i < Output::kPerRow; i += 2) probe = fma(output.at(0, i), output.at(0, i + 1), probe);
  return is_finite(probe) && !coarse;
}

// A row that cannot be trusted becomes NaN. `output` holds those `columns`.
template <class Scores, class Output>
KD_DEVICE void store_output(const Problem& p, const Work& work, int first_row, const Softmax<Scores>& softmax,
                            Output& output, Range columns = {0, kHeadV}) {
  const i64 stride = p.out_strides[kColumn];
  KD_UNROLL
  for (int slot = 0; slot < Output::kSlots; ++slot) {
    const Destination to = {p, work, row_at(p, work, first_row + Output::row(slot))};
    const bool valid = is_real(work, to.row);
    Denominator denominator = softmax.denominator(slot);
    if (!is_sound(work) || softmax.is_coarse(slot)) denominator.sum = not_a_number();
    const float factor = denominator.reciprocal() * dropout_factor(p) * value_scale(p, work);
    if (!to.is_part()) {
      store_row<kWideStores>(to.out() + columns.begin * stride, stride, columns.end - columns.begin, valid,
                             output, slot, factor);
    } else if (valid) {
      store_row<true>(to.part() + columns.begin, 1, Output::kColumns, true, output, slot, factor);
    }
    if (valid && columns.begin + Output::first_column() == 0) to.set_denominator(denominator);
  }
}

}  // namespace kd::fmha
