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
