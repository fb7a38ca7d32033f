// Products of tiles: sums[M x N] += a[M x K] * b[K x N], by a whole wave.
//
// `a` is in registers or in shared memory, `b` in shared memory; there, either may be `transposed`. If `b` is
// swizzled, the four waves of a warpgroup multiply together: see warpgroup.h.
#pragma once

#include "arch/hints.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace kd {

template <class Sums, class A, class B>
KD_DEVICE void check_product(const Sums&, const A&, const B&) {
  static_assert(kSame<typename A::Element, typename B::Element>, "a product's operands must have one type");
  static_assert(A::kColumns == B::kRows, "the left operand must have as many columns as the right has rows");
  static_assert(Sums::kRows == A::kRows && Sums::kColumns == B::kColumns,
                "the sums must have the rows of the left operand and the columns of the right");
}

// One instruction's operand, whose k runs along the rows of `from`.
template <class Unit, bool kIsB, class From>
KD_DEVICE typename Unit::A fragment_of(const From& from, int m, int k) {
  if constexpr (From::kInRegisters) {
    return from.fragments[m][k];
  } else {
    using Tile = typename From::Tile;
    const int step = From::kTransposed ? Tile::offset(k * Unit::kK, m * Unit::kM)
                                       : Tile::offset(m * Unit::kM, k * Unit::kK);
    return Unit::template load_operand<kIsB, From::kTransposed != Tile::kColumnMajor>(
        from.tile.values + Tile::offset(from.row, from.column) + step, Tile::kStride);
  }
}

// CDNA has few waves to hide the latency of LDS, and left to itself its compiler loads each operand just
// before its use. So the operands come in batches, and with kAhead each is loaded while the one before is
// multiplied. A batch has 16 or 32 values along K, which is what one wide read brings, and one of CDNA4's
// instructions takes.
template <class Unit, bool kAhead, class Sums, class A, class B>
KD_DEVICE void multiply_in_batches(Sums& sums, const A& a, const B& b) {
  constexpr int kStrips = Sums::kRows / Unit::kM, kAcross = Sums::kColumns / Unit::kN,
                kSteps = B::kRows / Unit::kK;
  constexpr int kDeep = sizeof(typename Unit::A) == 8 && kSteps % 2 == 0 ? 2 : 1;
  constexpr int kWide = kAcross % 4 == 0   ? 4
                        : kAcross % 3 == 0 ? 3
                                           : 2 - kAcross % 2,
                kGroups = kAcross / kWide;
  constexpr int kBatches = kSteps / kDeep * kGroups;
  struct Batch {
    typename Unit::A left[kStrips][kDeep], right[kWide][kDeep];
  } next;
  const auto fetch = [&](int batch) {
    const int k = batch / kGroups * kDeep, n = batch % kGroups * kWide;
    KD_UNROLL
    for (int i = 0; i < kStrips * kDeep * !n; ++i)
      next.left[i / kDeep][i % kDeep] = fragment_of<Unit, false>(a, i / kDeep, k + i % kDeep);
    KD_UNROLL
    for (int i = 0; i < kWide * kDeep; ++i)
      next.right[i / kDeep][i % kDeep] = fragment_of<Unit, true>(transposed(b), n + i / kDeep, k + i % kDeep);
  };
  if (kAhead) fetch(0);
  KD_UNROLL
  for (int batch = 0; batch < kBatches; ++batch) {
    if (!kAhead) schedule_fence(), fetch(batch);
    const Batch now = next;
    if (kAhead) await_shared_loads();
    if (kAhead && batch + 1 < kBatches) fetch(batch + 1), schedule_matrix_fence();
    KD_UNROLL
    for (int i = 0; i < kWide * kStrips; ++i) {
      const int m = i % kStrips, n = i / kStrips;
      Unit::multiply_steps(sums.fragments[m][batch % kGroups * kWide + n], now.left[m], now.right[n]);
    }
    if (kAhead) schedule_matrix_fence();
  }
}

// Where registers are short, kStepsAtOnce limits the steps along K that AMD's compiler loads together.
// kSubnormals spends more instructions where one would read them as zero; `a` is then in shared memory.
template <int kStepsAtOnce = 0, bool kSubnormals = false, class Sums, class A, class B>
KD_DEVICE void multiply_add(Sums& sums, const A& a, const B& b) {
  check_product(sums, view(a), view(b));
  using Right = decltype(transposed(b));
  if constexpr (Right::Tile::kSwizzled) {
    multiply_on_warpgroup(sums, view(a), b);
  } else {
    using T = typename B::Element;
    using Unit = Matrix<T, Sums::Unit::kM, kSubnormals ? kKeepsSubnormals<T> : kHasMatrixInstruction<T>>;
#if KD_CDNA
    if constexpr (kSame<typename Unit::Pair, u32>)
      return multiply_in_batches<Unit, KD_CDNA >= 2>(sums, view(a), b);
#endif
    constexpr int kStrips = Sums::kRows / Unit::kM;
    KD_UNROLL
    for (int k = 0; k < B::kRows / Unit::kK; ++k) {
      if (kStepsAtOnce && k % max(kStepsAtOnce, 1) == 0) schedule_fence();
      typename Unit::A left[kStrips];
      KD_UNROLL
      for (int m = 0; m < kStrips; ++m) left[m] = fragment_of<Unit, false>(view(a), m, k);
      KD_UNROLL
      for (int n = 0; n < Sums::kColumns / Unit::kN; ++n) {
        const typename Unit::B right = fragment_of<Unit, true>(transposed(b), n, k);
        KD_UNROLL
        for (int m = 0; m < kStrips; ++m) Unit::multiply(sums.fragments[m][n], left[m], right);
      }
    }
  }
}

}  // namespace kd
