// Tiles in shared memory, and views of them.
#pragma once

#include "arch/matrix.h"

namespace kd {

// The first two are padded against bank conflicts. warpgroup.h has the third.
template <int kMore>
struct Padded {
  static constexpr int kMorePadding = kMore;  // Elements.
};
struct RowMajor : Padded<0> {};
struct ColumnMajor : Padded<0> {};
// Row-major, for a tile that is only read transposed. Half a wave of CDNA4 then takes 128 / kSize rows at
// once.
#if KD_CDNA >= 4
template <int kColumns, int kSize>
using ForTransposing = Padded<(kSize == 16 ? 16 : 32 - kColumns % 64) - Matrix<bf16, kSize>::kPadding>;
#else
template <int kColumns, int kSize>
using ForTransposing = RowMajor;
#endif
template <int kPanel = 64>
struct Swizzled;

template <class T, int kHeight, int kWidth, class Layout = RowMajor>
struct alignas(16) SharedTile {
  using Element = T;
  static constexpr int kRows = kHeight, kColumns = kWidth;
  static constexpr bool kColumnMajor = kSame<Layout, ColumnMajor>, kSwizzled = false;
  static constexpr int kStride =
      (kColumnMajor ? kRows : kColumns) + Matrix<T, 16>::kPadding + Layout::kMorePadding;

  T values[(kColumnMajor ? kColumns : kRows) * kStride];

  static KD_DEVICE constexpr int offset(int row, int column) {
    return kColumnMajor ? column * kStride + row : row * kStride + column;
  }
  KD_DEVICE T* at(int row, int column) { return values + offset(row, column); }
};

// A part of a shared tile, or of its transpose. It starts at `row` and `column` of the tile itself.
template <class Whole, int kHeight = Whole::kRows, int kWidth = Whole::kColumns, bool kFlipped = false>
struct View {
  using Tile = Whole;
  using Element = typename Tile::Element;
  static constexpr int kRows = kHeight, kColumns = kWidth;
  static constexpr bool kTransposed = kFlipped, kInRegisters = false;

  const Tile& tile;
  int row, column;
};

template <class T, int kRows, int kColumns, class Layout>
KD_DEVICE auto view(const SharedTile<T, kRows, kColumns, Layout>& tile) {
  return View<SharedTile<T, kRows, kColumns, Layout>>{tile, 0, 0};
}
// Views and tiles in registers stand for themselves.
template <class Operand, bool = Operand::kInRegisters>
KD_DEVICE const Operand& view(const Operand& operand) {
  return operand;
}

template <bool kIf = true, class Operand>
KD_DEVICE auto transposed(const Operand& operand) {
  const auto v = view(operand);
  using V = decltype(v);
  static_assert(!V::kInRegisters, "only a tile in shared memory can be transposed");
  constexpr int kRows = kIf ? V::kColumns : V::kRows, kColumns = kIf ? V::kRows : V::kColumns;
  return View<typename V::Tile, kRows, kColumns, V::kTransposed != kIf>{v.tile, v.row, v.column};
}

// kCount rows from `first` on, which is a multiple of 16.
template <int kCount, class Operand>
KD_DEVICE auto rows_of(const Operand& operand, int first) {
  const auto v = view(operand);
  using V = decltype(v);
  static_assert(kCount <= V::kRows, "the tile has fewer rows than that");
  return View<typename V::Tile, kCount, V::kColumns, V::kTransposed>{
      v.tile, v.row + (V::kTransposed ? 0 : first), v.column + (V::kTransposed ? first : 0)};
}

template <int kCount, class Operand>
KD_DEVICE auto columns_of(const Operand& operand, int first) {
  return transposed(rows_of<kCount>(transposed(operand), first));
}

}  // namespace kd
