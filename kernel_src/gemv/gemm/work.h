// Which tile of y a block computes.
#pragma once

#include "arch/hints.h"
#include "gemv/common.h"
#include "tile/global.h"

namespace kd::gemv {

KD_CONSTANT(kVectors, 32);
KD_CONSTANT(kStrips, 1);  // Tiles of 16 rows that a wave takes.
KD_CONSTANT(kStages, 2);  // Of x, in shared memory.

struct Tiling : Problem {
  int row_blocks, units;
};

struct Place {
  int first_row, first_vector;
};

// Blocks that run at once take a band of a few tiles of vectors, which stay in the cache while the weights
// go by.
template <int kRows>
KD_DEVICE Place place_of(const Tiling& p, u32 tile) {
  constexpr u32 kBand = 4;
  const u32 first = tile / p.row_blocks / kBand * kBand, width = min(kBand, p.passes.value - first);
  const u32 within = tile - first * p.row_blocks;
  return {int(within / width) * kRows, int(first + within % width) * kVectors};
}

// The block's vectors, from column `k` on. Few calls fill a tile, and rows that are looked up are copied at
// full speed even then.
template <class T, int kColumns>
KD_DEVICE auto vectors_at(const Tiling& p, Place place, int k) {
  const EvenRows<const T> rows = {in_global(static_cast<const T*>(p.x)) + place.first_vector * p.x_stride + k,
                                  p.x_stride};
  const auto look_up = [=](int row) { return rows(row); };
  return global_tile<kColumns>(look_up, p.vectors - place.first_vector, p.length - k, 1, true);
}

// Where part `part` of `parts` of a row begins.
KD_DEVICE int first_unit_of(const Tiling& p, int part, int parts) { return u32(p.units) * part / parts; }

}  // namespace kd::gemv
