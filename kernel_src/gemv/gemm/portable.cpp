// Quantized weights times many vectors, on any matrix unit.
//
// x comes through shared memory, a slab at a time. Each wave loads its rows' codes straight into registers, a
// unit ahead, and decodes them there. Where there are too few tiles, `p.parts` blocks share one, each with a
// part of K, and sum.cpp adds up what they leave.
#include "gemv/gemm/weights.h"
#include "tile/pipeline.h"
#include "tile/product.h"

namespace kd::gemv {

struct Params : Tiling {
  float* partial;  // [part][vector][row]
  i64 partial_stride;
  int parts;
};

using Inputs = SharedTile<Element, kVectors, kSlab>;
KD_SHARED_BYTES(kStages * sizeof(Inputs));

// RDNA3 wants a whole row in each lane, which leaves no registers for a second unit.
constexpr bool kLoadsAhead = sizeof(Matrix<bf16, 16>::A) <= 16;

KD_KERNEL(gemm_portable) {
  const int part = u32(block_x()) % p.parts, first = first_unit_of(p, part, p.parts);
  const int units = first_unit_of(p, part + 1, p.parts) - first;
  const Place place = place_of<kWaves * kStrips * kTileRows>(p, u32(block_x()) / p.parts);
  const int first_row = place.first_row + uniform(wave_id()) * kStrips * kTileRows;
  await_previous_launch();
  allow_next_launch();

  UnitWeights weights[kStrips], next[kStrips];
  const auto load_unit = [&](int unit) {
    KD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      next[strip].load(unit_at(p, first_row / kTileRows + strip, first + unit));
  };
  if (kLoadsAhead) load_unit(0);
  float row_offsets[kStrips][Unit::kRows];
  KD_UNROLL
  for (int strip = 0; strip < kStrips; ++strip)
    find_row_offsets(p, first_row + strip * kTileRows, row_offsets[strip]);

  Sums<kStrips> sums = {};
  const auto multiply_slab = [&](int step, auto x) {
    Slabs<kStrips> slabs;
    KD_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (u32(step) % kSlabs != slab) continue;
      if (slab == 0 && !kLoadsAhead) load_unit(step / kSlabs);
      KD_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        if (slab == 0) weights[strip] = next[strip], weights[strip].prepare(row_offsets[strip]);
        weights[strip].decode(slabs.fragments[strip], slab);
      }
      if (slab == 0 && kLoadsAhead && step / kSlabs + 1 < units) load_unit(step / kSlabs + 1);
    }
    multiply_add<0, true>(sums, slabs, transposed(x));
  };
  const InputMatrix x(static_cast<const Element*>(p.x), p.vectors, p.length, p.x_stride, nullptr);
  const auto x_at = [&](int step) {
    return x.tile<kVectors, kSlab>(place.first_vector / kVectors, first * kSlabs + step);
  };
  run_steps<kStages>(units * kSlabs, multiply_slab,
                     CopyStream(reinterpret_cast<Inputs*>(shared_memory()), x_at));

  if (p.parts == 1) return store_sums(p, p.y, p.y_strides[0], sums, {first_row, place.first_vector});
  float* partial = p.partial + i64(part) * p.vectors * p.partial_stride;
  store_sums(p, partial, p.partial_stride, sums, {first_row, place.first_vector});
}

}  // namespace kd::gemv
