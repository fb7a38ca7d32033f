// Which tile of y a block computes.
#pragma once

#include "gemv/common.h"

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

// Where part `part` of `parts` of a row begins.
KD_DEVICE int first_unit_of(const Tiling& p, int part, int parts) { return u32(p.units) * part / parts; }

}  // namespace kd::gemv
