// The public face of the tile layer, which docs/tiles.md describes: tiles that belong to a whole block.
#pragma once

#include "tile/pipeline.h"
#include "tile/product.h"

namespace kd {

// Each wave holds an equal share of the rows, which for wgmma must be 16.
template <int kRows, int kColumns>
struct BlockSums {
  static_assert(kThreads == 2 * kRows && kRows % 64 == 0,
                "sums have a multiple of 64 rows, and their block has two threads for each row");
  static_assert(kColumns <= 256, "sums have at most 256 columns");
  using Share = Accumulator<kRows * kWaveSize / kThreads, kColumns>;

  Share own = {};

  static KD_DEVICE int first_row() { return uniform(wave_id()) * Share::kRows; }

  // Replaces each value by function(value, row, column).
  template <class Function>
  KD_DEVICE void map(Function function, int first = first_row()) {
    own.map([&](float value, int row, int column) { return function(value, first + row, column); });
  }

  // Combines term(value) over each row, and replaces each value by function(value, its row's result).
  template <class Term, class Combine, class Function>
  KD_DEVICE void reduce_rows(Term term, Combine combine, Function function) {
    KD_UNROLL
    for (int slot = 0; slot < Share::kSlots; ++slot) {
      float result = term(own.at(slot, 0));
      KD_UNROLL
      for (int i = 1; i < Share::kPerRow; ++i) result = combine(result, term(own.at(slot, i)));
      result = Share::Unit::row_reduce(result, combine);
      KD_UNROLL
      for (int i = 0; i < Share::kPerRow; ++i) own.at(slot, i) = function(own.at(slot, i), result);
    }
  }
};

template <class T, int kRows, int kColumns>
KD_DEVICE auto convert(const BlockSums<kRows, kColumns>& sums) {
  return convert<T>(sums.own);
}

template <class T, class = void>
inline constexpr bool kIsOperand = false;
template <class T>
inline constexpr bool kIsOperand<T, decltype(void(T::kInRegisters))> = true;

template <int kRows, int kColumns, class A, class B>
KD_DEVICE void multiply_add(BlockSums<kRows, kColumns>& sums, const A& a, const B& b) {
  static_assert(kIsOperand<A> && kIsOperand<B>,
                "an operand is a tile that `pipeline` or `convert` has given");
  static_assert(!B::kInRegisters, "the right operand of a product must be in shared memory");
  if constexpr (A::kInRegisters) {
    multiply_add(sums.own, a, b);
  } else {
    static_assert(A::kRows == kRows, "the sums must have the rows of the left operand");
    multiply_add(sums.own, rows_of<decltype(sums.own)::kRows>(a, sums.first_row()), b);
  }
}

// It is dense, and starts on a multiple of 16 bytes.
template <class T>
struct OutputMatrix {
  static_assert(kHasMatrixInstruction<T> || kSame<T, float>, "sums are stored as f16, bf16 or float");
  T* data;
  int rows, columns;

  KD_DEVICE OutputMatrix(T* data, int rows, int columns) : data(data), rows(rows), columns(columns) {}

  // As tile number i down and j across. What lies outside the matrix is left out.
  template <int kRows, int kColumns>
  KD_DEVICE void store(BlockSums<kRows, kColumns>& sums, int i, int j) const {
    const int column = j * kColumns, room = j < 0 ? 0 : columns - column;
    KD_UNROLL
    for (int slot = 0; slot < sums.own.kSlots; ++slot) {
      const int row = i * kRows + sums.first_row() + sums.own.row(slot);
      T* to = data + i64(row) * columns + column;
      if (columns % 8 == 0) store_row<true>(to, 1, room, u32(row) < u32(rows), sums.own, slot, 1.f);
      if (columns % 8 != 0) store_row<false>(to, 1, room, u32(row) < u32(rows), sums.own, slot, 1.f);
    }
  }
};

}  // namespace kd
