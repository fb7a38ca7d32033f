// A float32 matrix in global memory to which many blocks add their sums.
//
// It is kept as the matrix unit holds it, so that each access of a wave covers whole cache lines: fragments
// of 16 x 16 in row-major order, and in each one runs of kAtomicRun values, those of all lanes side by side.
#pragma once

#include "arch/atomic.h"
#include "tile/registers.h"

namespace kd {

template <int kColumns>
struct Totals {
  using Run = Vec<float, kAtomicRun>;
  float* data;

  // By a wave, for the part that starts at `row` and `column`, which are multiples of 16.
  template <class Sums>
  KD_DEVICE void add(Sums& sums, int row, int column) const {
    for_each_run(sums, row, column, [](Run& own, float* place) { atomic_add_run(place, own); });
  }
  template <class Sums>
  KD_DEVICE void write(Sums& sums, int row, int column) const {
    for_each_run(sums, row, column, [](Run& own, float* place) { store(place, own); });
  }
  template <class Sums>
  KD_DEVICE void read(Sums& sums, int row, int column) const {
    for_each_run(sums, row, column, [](Run& own, float* place) { own = load<Run>(place); });
  }

  // Calls visit(a run of the sums, its place in memory).
  template <int kHeight, int kWidth, class Visit>
  KD_DEVICE void for_each_run(Accumulator<kHeight, kWidth>& sums, int row, int column, Visit visit) const {
    constexpr int kValues = Accumulator<16, 16>::Unit::kValues;
    float* corner = data + (row * kColumns + column * 16 + lane_id() * kAtomicRun);
    KD_UNROLL
    for (int i = 0; i < kHeight * kWidth / kWaveSize; i += kAtomicRun) {
      const int m = i / kValues / (kWidth / 16), n = i / kValues % (kWidth / 16), e = i % kValues;
      if (kColumns % kWidth && column + n * 16 >= kColumns) continue;
      Run run;
      KD_UNROLL
      for (int r = 0; r < kAtomicRun; ++r) run[r] = sums.fragments[m][n][e + r];
      visit(run, corner + (m * 16 * kColumns + n * 256 + e * kWaveSize));
      KD_UNROLL
      for (int r = 0; r < kAtomicRun; ++r) sums.fragments[m][n][e + r] = run[r];
    }
  }
};

// Floats add up to the same bits only in the same order. With a counter that starts at 0, blocks take turns:
// a block may wait only for those of lower numbers, which a GPU starts first. One thread calls each function,
// with a barrier between that and the block's additions.
KD_DEVICE void await_turn(int* counter, int turn) {
  while (atomic_read(counter) < turn) while_unchanged(counter);
}
KD_DEVICE void end_turn(int* counter, int turn) { atomic_publish(counter, turn + 1); }

}  // namespace kd
