// The matrix unit for products with few columns: C[16 x 8] += A[16 x 16] * B[8 x 16]^T, from registers.
//
// The 16 values along k come in four quarters of four values, each quarter two words. A sum does not care
// in which order k runs, so only the agreement of A and B matters.
//   kRows, row(slot)            the rows of A and of C that a lane holds, eight apart
//   kQuarters, quarter(i)       its consecutive quarters of those rows of A, and of its column of B
//   b_column()                  that column
//   kRun, first_column()        its consecutive columns of C; c[slot * kRun + e] is column first + e
#pragma once

#include "arch/matrix.h"

namespace kd {

template <class T>
struct ThinMatrix {
  static_assert(kHasMatrixInstruction<T>, "ThinMatrix takes f16 or bf16; tile/thin.h takes float too");
  using Quarter = Vec<u32, 2>;

#if KD_NVIDIA
  static constexpr int kRows = 2, kQuarters = 1, kRun = 2;
  using C = Vec<float, 4>;

  static KD_DEVICE int row(int slot) { return lane_id() / 4 + slot * 8; }
  static KD_DEVICE int quarter(int) { return lane_id() % 4; }
  static KD_DEVICE int b_column() { return lane_id() / 4; }
  static KD_DEVICE int first_column() { return lane_id() % 4 * kRun; }

  static KD_DEVICE void multiply(C& c, const Quarter (&a)[2][1], const Quarter (&b)[1]) {
    const u32 words[4] = {a[0][0][0], a[1][0][0], a[0][0][1], a[1][0][1]};
    mma_16x8x16<T>(c.values, words, b[0].values);
  }

#else
  // The instructions have 16 columns. The eight are spread so that every lane gets an equal share of C, in
  // its first elements; the others repeat them.
  using Full = Matrix<T, 16>;
  using C = typename Full::C;
  static constexpr int kRows = 1, kQuarters = sizeof(typename Full::A) / sizeof(Quarter);
  static constexpr int kRun = 128 / kWaveSize;

  static KD_DEVICE int row(int) { return lane_id() % 16; }
  static KD_DEVICE int quarter(int i) { return (lane_id() / 16 * kQuarters) % 4 + i; }
  static KD_DEVICE int first_column() { return lane_id() / 16 * kRun; }

  static KD_DEVICE int b_column() {
    const int column = lane_id() % 16;
    if constexpr (Full::kRun == 1) return column % 2 * kRun + column / 2 % kRun;
    return column / Full::kRun * kRun + column % kRun;
  }

  static KD_DEVICE void multiply(C& c, const Quarter (&a)[1][kQuarters], const Quarter (&b)[kQuarters]) {
    typename Full::A full_a, full_b;
    KD_UNROLL
    for (int i = 0; i < 2 * kQuarters; ++i) {
      full_a[i] = a[0][i / 2][i % 2];
      full_b[i] = b[i / 2][i % 2];
    }
    Full::multiply(c, full_a, full_b);
  }
#endif
};

}  // namespace kd
