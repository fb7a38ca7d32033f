// Sums of a whole block, of which each wave holds one patch. Both operands of their products are in shared
// memory, and square patches read the least of it.
#pragma once

#include "tile/product.h"

namespace kd {

struct Grid {
  int down, across;
};

// Cuts `rows` x `columns` fragments into as many equal patches as there are waves, or else into fewer.
KD_DEVICE constexpr Grid grid_of(int rows, int columns, int waves) {
  Grid best = {1, 1};
  for (int down = 1; down <= rows; ++down) {
    for (int across = 1; across <= columns && down * across <= waves; ++across) {
      if (rows % down || columns % across) continue;
      const int more = down * across - best.down * best.across;
      const bool squarer = rows / down + columns / across <= rows / best.down + columns / best.across;
      if (more > 0 || (more == 0 && squarer)) best = {down, across};
    }
  }
  return best;
}

template <int kRows, int kColumns>
struct PatchedSums {
  static constexpr int kWaves = kThreads / kWaveSize, kDown = grid_of(kRows / 16, kColumns / 16, kWaves).down,
                       kAcross = grid_of(kRows / 16, kColumns / 16, kWaves).across;
  using Patch = Accumulator<kRows / kDown, kColumns / kAcross>;

  Patch own = {};
  int wave;

  // `wave` is `uniform(wave_id())`, which a loop had better find once.
  KD_DEVICE explicit PatchedSums(int wave) : wave(wave) {}

  KD_DEVICE bool has_patch() const { return kDown * kAcross == kWaves || wave < kDown * kAcross; }
  KD_DEVICE int first_row() const { return u32(wave) / kAcross * Patch::kRows; }
  KD_DEVICE int first_column() const { return u32(wave) % kAcross * Patch::kColumns; }
};

// Such sums leave few registers, so the operands are loaded step by step.
template <bool kSubnormals = true, int kRows, int kColumns, class A, class B>
KD_DEVICE void add_product(PatchedSums<kRows, kColumns>& sums, const A& a, const B& b) {
  using Patch = decltype(sums.own);
  if (!sums.has_patch()) return;
  multiply_add<1, kSubnormals>(sums.own, rows_of<Patch::kRows>(a, sums.first_row()),
                               transposed(rows_of<Patch::kColumns>(transposed(b), sums.first_column())));
}

// Rounds the sums into shared memory, as an operand of further products.
template <class T, int kRows, int kColumns>
KD_DEVICE void store(SharedTile<T, kRows, kColumns>& tile, PatchedSums<kRows, kColumns>& sums) {
  using Patch = decltype(sums.own);
  constexpr int kRun = min(Patch::kRun, 4), kPerWord = sizeof(T) == 2 && kRun > 1 ? 2 : 1;
  if (!sums.has_patch()) return;
  T* corner = tile.at(sums.first_row(), sums.first_column() + Patch::first_column());
  KD_UNROLL
  for (int slot = 0; slot < Patch::kSlots; ++slot) {
    KD_UNROLL
    for (int i = 0; i < Patch::kPerRow; i += kRun) {
      Vec<Either<kPerWord == 1, T, u32>, kRun / kPerWord> words;
      KD_UNROLL
      for (int e = 0; e < kRun; e += kPerWord) {
        const float value = sums.own.at(slot, i + e);
        if constexpr (kPerWord == 1) words[e] = from_float<T>(value);
        if constexpr (kPerWord == 2) words[e / 2] = pack2<T>(value, sums.own.at(slot, i + e + 1));
      }
      store(corner + tile.offset(Patch::row(slot), Patch::step(i)), words);
    }
  }
}

}  // namespace kd
