// Products with few columns, from registers: sums[16 x 8] += a[16 x 16] * b[8 x 16]^T, in the layout of
// ThinMatrix. `a` is of the type Term. `b` is of T, and is not rounded.
#pragma once

#include "arch/matrix_thin.h"

namespace kd {

template <class T>
struct ThinProduct {
  static_assert(kHasMatrixInstruction<T> || kSame<T, float>, "the thin product takes f16, bf16 or float");
  // As bf16, the subnormals of f16 are normal.
  static constexpr int kCount = kSame<T, f16> && !KD_HAS_MATRIX_FLUSHES_SUBNORMALS ? 1 : kTerms<T>;
  using Term = Either<kCount == 1, T, bf16>;
  using Unit = ThinMatrix<Term>;
  using Quarter = typename Unit::Quarter;

  Quarter b[kCount][Unit::kQuarters];

  // Four values as they lie in memory. With kInterleaved they go 0, 2, 1, 3 along k, which suits the bytes of
  // a word in `a`.
  template <bool kInterleaved = true>
  KD_DEVICE void set_b(int quarter, const u32* words) {
    if constexpr (kCount == 1 && !kInterleaved) {
      b[0][quarter] = {{words[0], words[1]}};
    } else if constexpr (kCount == 1) {
      b[0][quarter] = {{join_halves<0>(words[0], words[1]), join_halves<1>(words[0], words[1])}};
    } else {
      float x[4];
      KD_UNROLL
      for (int i = 0; i < 4; ++i)
        x[i] = kSame<T, f16> ? unpack2<f16>(words[i / 2])[i % 2] : bit_cast<float>(words[i]);
      constexpr int kSecond = kInterleaved ? 2 : 1;
      KD_UNROLL
      for (auto& term : b) term[quarter] = {{take_terms(x[0], x[kSecond]), take_terms(x[3 - kSecond], x[3])}};
    }
  }

  // a_at(slot, quarter) gives this lane's share of `a`. In lanes that are not `active`, `b` counts as zero.
  template <class At>
  KD_DEVICE void multiply_add(typename Unit::C& sums, At a_at, bool active = true) const {
    constexpr int kQuarters = Unit::kQuarters;
    Quarter a[Unit::kRows][kQuarters], own[kQuarters];
    KD_UNROLL
    for (int i = 0; i < Unit::kRows * kQuarters; ++i)
      a[i / kQuarters][i % kQuarters] = a_at(i / kQuarters, i % kQuarters);
    KD_UNROLL
    for (const auto& term : b) {
      KD_UNROLL
      for (int q = 0; q < kQuarters; ++q) own[q] = {{active ? term[q][0] : 0, active ? term[q][1] : 0}};
      Unit::multiply(sums, a, own);
    }
  }
};

}  // namespace kd
