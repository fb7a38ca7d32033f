// Tiles in a wave's registers, in the layouts of its matrix unit. kSize is the side of one instruction.
#pragma once

#include "arch/matrix.h"

namespace kd {

// Floats, as products leave them. A lane has kPerRow of each of kSlots rows, in runs of kRun columns.
template <int kHeight, int kWidth, int kSize = 16>
struct Accumulator {
  static_assert(kHeight % kSize == 0 && kWidth % kSize == 0, "a tile's sides are multiples of 16");
  using Unit = Matrix<bf16, kSize>;  // Every type gives the same layout.
  static constexpr int kRows = kHeight, kColumns = kWidth, kSlots = kRows / kSize * Unit::kRows,
                       kRun = Unit::kRun;
  static constexpr int kPerFragment = Unit::kValues / Unit::kRows, kPerRow = kColumns / kSize * kPerFragment;

  typename Unit::C fragments[kRows / kSize][kColumns / kSize];

  static KD_DEVICE int row(int slot) { return slot / Unit::kRows * kSize + Unit::row(slot % Unit::kRows); }
  static KD_DEVICE int first_column() { return Unit::column(0); }

  // Value i of a row is in the column first_column() + step(i). In a fragment, the rows' runs alternate.
  static KD_DEVICE constexpr int element(int i) {
    return i / kRun * kRun * Unit::kRows % Unit::kValues + i % kRun;
  }
  static KD_DEVICE constexpr int step(int i) {
    return i / kPerFragment * kSize + Unit::column_step(element(i));
  }
  KD_DEVICE float& at(int slot, int i) {
    return fragments[slot / Unit::kRows][i / kPerFragment][element(i) + slot % Unit::kRows * kRun];
  }

  // Calls visit(value, step, of_row(row)) for all of them. `of_row` runs once for each row.
  template <class OfRow, class Visit>
  KD_DEVICE void for_each(OfRow of_row, Visit visit) {
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto own = of_row(row(slot));
      KD_UNROLL
      for (int i = 0; i < kPerRow; ++i) visit(at(slot, i), step(i), own);
    }
  }

  // Replaces each value by function(value, row, column).
  template <class Function>
  KD_DEVICE void map(Function function) {
    for_each([](int row) { return row; },
             [&](float& value, int step, int row) { value = function(value, row, first_column() + step); });
  }

  // Combines this lane's values in one row with `x`. `Unit::row_reduce` then joins the lanes.
  template <class Combine>
  KD_DEVICE float fold_row(int slot, float x, Combine combine) {
    KD_UNROLL
    for (int i = 0; i < kPerRow; ++i) x = combine(x, at(slot, i));
    return x;
  }

  KD_DEVICE void scale_row(int slot, float factor) {
    KD_UNROLL
    for (int i = 0; i < kPerRow; ++i) at(slot, i) *= factor;
  }
};

// Calls visit(row, column, the value of each) for Accumulators of one shape.
template <class Visit, class Sums, class... Others>
KD_DEVICE void for_each_place(Visit visit, Sums& sums, Others&... others) {
  KD_UNROLL
  for (int slot = 0; slot < Sums::kSlots; ++slot) {
    KD_UNROLL
    for (int i = 0; i < Sums::kPerRow; ++i)
      visit(Sums::row(slot), Sums::first_column() + Sums::step(i), sums.at(slot, i), others.at(slot, i)...);
  }
}

// The transpose of an Accumulator, as far as visiting its values goes.
template <class Sums>
struct TransposedSums {
  static constexpr int kColumns = Sums::kRows, kRun = 1;
  Sums& sums;

  static KD_DEVICE int first_column() { return Sums::row(0); }

  template <class OfRow, class Visit>
  KD_DEVICE void for_each(OfRow of_row, Visit visit) {
    KD_UNROLL
    for (int i = 0; i < Sums::kPerRow; ++i) {
      const auto own = of_row(Sums::first_column() + Sums::step(i));
      KD_UNROLL
      for (int slot = 0; slot < Sums::kSlots; ++slot)
        visit(sums.at(slot, i), Sums::row(slot) - Sums::row(0), own);
    }
  }
  template <class Function>
  KD_DEVICE void map(Function function) {
    sums.map([&](float value, int row, int column) { return function(value, column, row); });
  }
};

// The left operand of a product.
template <class T, int kHeight, int kWidth, int kSize = 16>
struct RegisterTile {
  static_assert(kHeight % kSize == 0 && kWidth % 16 == 0, "a tile's sides are multiples of 16");
  using Element = T;
  using Unit = Matrix<T, kSize>;
  static constexpr int kRows = kHeight, kColumns = kWidth;
  static constexpr bool kInRegisters = true;

  typename Unit::A fragments[kRows / kSize][kColumns / Unit::kK];
};

// Rounds sums to T, for the next product. They never pass through memory. See pack2 for kAnyNan.
template <class T, bool kAnyNan = true, int kRows, int kColumns, int kSize>
KD_DEVICE RegisterTile<T, kRows, kColumns, kSize> convert(const Accumulator<kRows, kColumns, kSize>& sums) {
  using Unit = Matrix<T, kSize>;
  constexpr int kSteps = kColumns / Unit::kK, kPerFragment = kSize / Unit::kK;
  RegisterTile<T, kRows, kColumns, kSize> tile;
  KD_UNROLL
  for (int i = 0; i < kRows / kSize * kSteps; ++i) {
    const int m = i / kSteps, k = i % kSteps;
    tile.fragments[m][k] =
        Unit::template as_operand<kAnyNan>(sums.fragments[m][k / kPerFragment], k % kPerFragment);
  }
  return tile;
}

}  // namespace kd
