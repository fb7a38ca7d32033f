// Tiles in global memory, with any strides, and their way into and out of registers.
#pragma once

#include "arch/streaming.h"
#include "tile/registers.h"

namespace kd {

template <class T>
struct EvenRows {
  T* first;
  i64 stride;

  KD_DEVICE T* operator()(int row) const { return first + row * stride; }
};

template <class T>
KD_DEVICE T element_of(const T* row) {
  return *row;
}

// `row(r)` is the address of a row: EvenRows, or a function that looks it up. Of the tile, `rows` and
// `columns` exist, and never more than kMaxColumns; the rest reads as zero. If `aligned`, rows are contiguous
// and start on multiples of 16 bytes. kReadOnce lets the tile leave the cache first.
template <class Rows, int kMaxColumns, bool kOnce>
struct GlobalTile {
  using Element = decltype(element_of((*static_cast<Rows*>(nullptr))(0)));
  static constexpr int kColumns = kMaxColumns;
  static constexpr bool kReadOnce = kOnce;

  Rows row;
  int rows, columns;
  i64 column_stride;
  bool aligned;
};

template <int kColumns, bool kReadOnce = false, class Rows>
KD_DEVICE auto global_tile(Rows row, int rows, int columns, i64 column_stride, bool aligned) {
  return GlobalTile<Rows, kColumns, kReadOnce>{row, rows, min(columns, kColumns), column_stride, aligned};
}

// By the block: brings up to `rows` rows as far as the L2 cache. It may come before `await_previous_launch`.
template <class Source>
KD_DEVICE void prefetch(const Source& source, int rows) {
  const int bytes = source.columns * int(sizeof(*source.row(0))) / 16 * 16;
  if (!source.aligned || bytes <= 0) return;
  for (int r = thread_id(); r < min(source.rows, rows); r += kThreads) prefetch_range(source.row(r), bytes);
}

// By a wave: the rows from `first_row` on. Nothing converts aligned pairs, so all are under way at once.
template <bool kByPairs = true, class T, int kRows, int kColumns, int kSize, class Source>
KD_DEVICE void load(RegisterTile<T, kRows, kColumns, kSize>& tile, const Source& source, int first_row) {
  using Unit = Matrix<T, kSize>;
  if constexpr (kByPairs) {
    if (!source.aligned || source.columns % 2) return load<false>(tile, source, first_row);
  }
  tile = {};
  KD_UNROLL
  for (int slot = 0; slot < kRows / kSize * Unit::kRows; ++slot) {
    const int r = first_row + Accumulator<kRows, kSize, kSize>::row(slot);
    if (r >= source.rows) continue;
    const T* row = source.row(r);
    const auto at = [&](int column) {
      return column < source.columns ? row[column * source.column_stride] : T{};
    };
    KD_UNROLL
    for (int i = 0; i < kColumns / Unit::kK * Unit::kPairs; ++i) {
      const int k = i / Unit::kPairs, n = i % Unit::kPairs, column = k * Unit::kK + Unit::pair_column(n);
      if (Unit::pair_slot(n) != slot % Unit::kRows) continue;
      typename Unit::Pair pair = {};
      if (!kByPairs) pair = Unit::pair_of(at(column), at(column + 1));
      if (kByPairs && column < source.columns) pair = load<decltype(pair)>(row + column);
      Unit::set_pair(tile.fragments[slot / Unit::kRows][k], n, pair);
    }
  }
}

// Lane l of four neighbours ends up with word l of each of them.
template <int kBit = 1>
KD_DEVICE void transpose_in_quad(Vec<u32, 4>& words) {
  const bool upper = lane_id() & kBit;
  KD_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i & kBit) continue;
    const u32 got = shuffle_xor<kBit>(upper ? words[i] : words[i + kBit]);
    words[i] = upper ? got : words[i];
    words[i + kBit] = upper ? words[i + kBit] : got;
  }
  if constexpr (kBit == 1) transpose_in_quad<2>(words);
}

// Stores the first `columns` of one row of sums, times `factor`. All lanes call it, even those whose row is
// not `valid`. With kWide the row is aligned, and `columns` a multiple of 8.
template <bool kWide, class T, class Sums>
KD_DEVICE void store_row(T* row, i64 stride, int columns, bool valid, Sums& sums, int slot, float factor) {
  // Runs of 4 bytes would write half sectors. A quad of lanes has 64 bytes in four of them.
  constexpr bool kByQuad = kWide && sizeof(T) == 2 && Sums::kRun == 2 && Sums::kColumns % 32 == 0;
  constexpr int kRun = kByQuad ? 8 : kWide ? Sums::kRun : 1, kPerWord = sizeof(T) == 2 && kRun > 1 ? 2 : 1;
  KD_UNROLL
  for (int i = 0; i < Sums::kPerRow; i += kRun) {
    Vec<Either<kPerWord == 1, T, u32>, kRun / kPerWord> words;
    KD_UNROLL
    for (int e = 0; e < kRun; e += kPerWord) {
      const float value = sums.at(slot, i + e) * factor;
      if constexpr (kPerWord == 1) words[e] = from_float<T>(value);
      if constexpr (kPerWord == 2) words[e / 2] = pack2<T>(value, sums.at(slot, i + e + 1) * factor);
    }
    if constexpr (kByQuad) transpose_in_quad(words);
    const int column = Sums::first_column() * (kByQuad ? 4 : 1) + Sums::step(i);
    if (valid && (columns >= Sums::kColumns || column < columns))
      store(row + column * (kWide ? 1 : stride), words);
  }
}

}  // namespace kd
