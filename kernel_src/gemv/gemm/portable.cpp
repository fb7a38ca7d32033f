// Quantized weights times many vectors, on any matrix unit.
//
// x comes through shared memory, a slab at a time. Each wave loads its own rows' codes, a unit ahead, and
// decodes them in registers. Where there are too few tiles, `p.parts` blocks share one, each with a part of
// K, and sum.cpp adds up what they leave.
#include "gemv/gemm/weights.h"
#include "tile/pipeline.h"
#include "tile/product.h"

namespace kd::gemv {

struct Params : Tiling {
  float* partial;  // [part][vector][row]
  i64 partial_stride;
  int parts;
};

constexpr int kBuffers = kHasAsyncCopy ? kStrips : 1;  // Of a wave.

// RDNA3's operands of three terms leave no registers for a second unit.
constexpr bool kLoadsAhead = sizeof(Unit::A) < 96;

struct Shared {
  SharedTile<Element, kVectors, kSlab> x[kStages];
  alignas(16) u8 units[kWaves][kBuffers][kUnitBytes<Format>];
};
KD_SHARED_BYTES(sizeof(Shared));

// A unit comes in wide loads, and reaches the lanes that need its words through shared memory. Asynchronous
// copies join the pipeline's, which has waited for them kStages steps later.
class UnitCopy {
  static_assert(kStages <= kSlabs);

 public:
  KD_DEVICE void start(const u8* unit, u8* buffer) {
    for_each_chunk([&](int i, int at) {
      if (kHasAsyncCopy) return copy_async(buffer + at, unit + at);
      held_[i] = load<Vec<u32, 4>>(unit + at);
    });
  }
  KD_DEVICE void finish(UnitWeights& weights, u8* buffer) {
    if constexpr (!kHasAsyncCopy) {
      for_each_chunk([&](int i, int at) { store(buffer + at, held_[i]); });
      sync_wave();
    }
    weights.load(buffer);
    sync_wave();
  }

 private:
  static constexpr int kRound = 16 * kWaveSize, kRounds = (kUnitBytes<Format> + kRound - 1) / kRound;

  template <class Visit>
  static KD_DEVICE void for_each_chunk(Visit visit) {
    KD_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (const int at = i * kRound + 16 * lane_id(); at < kUnitBytes<Format>) visit(i, at);
    }
  }

  Vec<u32, 4> held_[kRounds] = {};
};

// Calls visit(slab) in a branch for each value. Of such a loop, NVRTC may make one pass that indexes
// registers.
template <int kValue = 0, class Visit>
KD_DEVICE void with_constant(int slab, Visit visit) {
  if (slab == kValue) visit(kValue);
  if constexpr (kValue + 1 < kSlabs) with_constant<kValue + 1>(slab, visit);
}

KD_KERNEL(gemm_portable) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int part = u32(block_x()) % p.parts, first = first_unit_of(p, part, p.parts);
  const int units = first_unit_of(p, part + 1, p.parts) - first, wave = uniform(wave_id());
  const Place place = place_of<kWaves * kStrips * kTileRows>(p, u32(block_x()) / p.parts);
  const int first_row = place.first_row + wave * kStrips * kTileRows;
  await_previous_launch();
  allow_next_launch();

  UnitCopy copies[kStrips];
  UnitWeights weights[kStrips];
  float row_offsets[kStrips][Unit::kRows];
  const auto start_unit = [&](int strip, int unit) {
    copies[strip].start(unit_at(p, first_row / kTileRows + strip, first + unit),
                        shared.units[wave][strip % kBuffers]);
  };
  KD_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    if (kLoadsAhead) start_unit(strip, 0);
    find_row_offsets(p, first_row + strip * kTileRows, row_offsets[strip]);
  }

  Sums<kStrips> sums = {};
  const auto multiply_slab = [&](int step, auto x) {
    Slabs<kStrips> slabs;
    with_constant(u32(step) % kSlabs, [&](int slab) {
      KD_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        if (slab == 0) {
          if (!kLoadsAhead) start_unit(strip, step / kSlabs);
          copies[strip].finish(weights[strip], shared.units[wave][strip % kBuffers]);
          if (kLoadsAhead && step / kSlabs + 1 < units) start_unit(strip, step / kSlabs + 1);
          weights[strip].prepare(row_offsets[strip]);
        }
        weights[strip].decode(slabs.fragments[strip], slab);
      }
    });
    multiply_add<0, true>(sums, slabs, transposed(x));
  };
  const auto x_at = [&](int step) {
    return vectors_at<Element, kSlab>(p, place, first * kUnit + step * kSlab);
  };
  run_steps<kStages>(units * kSlabs, multiply_slab, CopyStream(shared.x, x_at));

  if (p.parts == 1) return store_sums(p, p.y, p.y_strides[0], sums, {first_row, place.first_vector});
  // Keeping `part` would spill.
  float* partial = p.partial + i64(u32(pinned(block_x())) % p.parts) * p.vectors * p.partial_stride;
  store_sums(p, partial, p.partial_stride, sums, {first_row, place.first_vector});
}

}  // namespace kd::gemv
