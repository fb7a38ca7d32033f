// Quantized weights times many vectors, on Hopper.
//
// One producer brings x into shared memory, and another the packed weights. A consumer warpgroup takes its
// rows' codes from there, and decodes a slab of them in registers while wgmma multiplies the slab before.
//
// Blocks stay, and take tile after tile. Where there are too few tiles, the kSplit blocks of a cluster share
// one instead, each with a part of K. They send each wave's sums to one block, which adds them in order.
#include "arch/cluster.h"
#include "arch/streaming.h"
#include "gemv/gemm/weights.h"
#include "tile/warpgroup.h"

namespace kd::gemv {

KD_CONSTANT(kConsumers, 2);
KD_CONSTANT(kSplit, 1);
KD_CONSTANT(kSpan, 64);         // The columns of each of the kStages stages of x.
KD_CONSTANT(kWeightStages, 2);  // Of one unit each.
KD_CONSTANT(kPrefetch, 2);      // The units that a block asks for while the launch ahead ends.
KD_CONSTANT(kTrial, 0);

struct Params : Tiling {
  TensorMap x_map;
};

constexpr int kConsumerWaves = 4 * kConsumers;
constexpr int kBlockTiles = kConsumerWaves * kStrips, kBlockRows = kBlockTiles * kTileRows;
constexpr int kBytes = kUnitBytes<Format>;

// The consumers share what the producers' warpgroup leaves of the registers that the block starts with.
constexpr int kProducerRegisters = 32, kStartRegisters = min(65536 / kMinBlocks / kThreads / 8 * 8, 248);
constexpr int kConsumerRegisters =
    min((kStartRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8, 248);

using Chunk = Vec<float, 4>;
constexpr int kChunks = kStrips * sizeof(Sums<1>) / sizeof(Chunk);
using Letter = Chunk[kChunks][kWaveSize];  // A wave's sums.

struct Shared {
  SharedTile<Element, kVectors, kSpan, Swizzled<>> x[kStages];
  alignas(16) u8 weights[kWeightStages][kBlockTiles][kBytes];
  Ring<kStages, kConsumerWaves> x_ring;
  Ring<kWeightStages, kConsumerWaves> weight_ring;
  Mailbox mailbox;
};
// The letters follow, by wave and then by sender.
KD_SHARED_BYTES(sizeof(Shared) + ceil_div(kConsumerWaves, kSplit) * (kSplit - 1) * sizeof(Letter));

KD_DEVICE int own_rank() { return u32(block_x()) % kSplit; }

// Calls visit(place, first unit, end unit) for each tile of this block.
template <class Visit>
KD_DEVICE void for_each_tile(const Params& p, Visit visit) {
  const int first = first_unit_of(p, own_rank(), kSplit), end = first_unit_of(p, own_rank() + 1, kSplit);
  u32 tile = u32(block_x()) / kSplit;
  KD_NO_UNROLL
  do visit(place_of<kBlockRows>(p, tile), first, end);
  while (kSplit == 1 && (tile += grid_x()) < u32(p.row_blocks * p.passes.value));
}

KD_DEVICE void produce_weights(const Params& p, Shared& shared) {
  u32 n = 0;
  for_each_tile(p, [&](Place place, int first, int end) {
    KD_NO_UNROLL
    for (int unit = first; unit < end; ++unit, ++n) {
      Barrier& full = shared.weight_ring.await_empty(n);
      full.arrive_and_expect(kBlockTiles * kBytes);
      KD_UNROLL
      for (int tile = 0; tile < kBlockTiles; ++tile)
        copy_range<(kTrial & 2) != 0>(shared.weights[n % kWeightStages][tile],
                                      unit_at(p, place.first_row / kTileRows + tile, unit), kBytes, full);
    }
  });
}

KD_DEVICE void produce_x(const Params& p, Shared& shared) {
  u32 n = 0;
  for_each_tile(p, [&](Place place, int first, int end) {
    KD_NO_UNROLL
    for (int k = first * kUnit; k < end * kUnit; k += kSpan, ++n)
      shared.x[n % kStages].load(p.x_map, {0, 0, place.first_vector, k}, shared.x_ring.await_empty(n));
  });
}

class Consumer {
 public:
  KD_DEVICE Consumer(const Params& p, Shared& shared, int wave) : p(p), shared(shared), wave(wave) {}

  KD_DEVICE void compute(Place place, int first, int end) {
    const int first_row = place.first_row + wave * kStrips * kTileRows;
    KD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      sums[strip] = {};
      find_row_offsets(p, first_row + strip * kTileRows, row_offsets[strip]);
    }
    int unit = first;
    KD_NO_UNROLL
    do multiply_unit(unit > first);
    while (++unit < end);
    KD_UNROLL
    for (auto& own : sums) await_products<0>(own);
    shared.x_ring.release(spans - 1);
    if constexpr (kSplit > 1) {
      await_blocks();
      if (wave % kSplit != own_rank()) return send_sums();
      add_letters();
    }
    KD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      store_sums(p, p.y, p.y_strides[0], sums[strip], {first_row + strip * kTileRows, place.first_vector});
  }

 private:
  KD_DEVICE void multiply_unit(bool follows_another) {
    constexpr int kSpanSlabs = kSpan / kSlab;
    UnitWeights weights[kStrips];
    shared.weight_ring.await_full(units);
    KD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      weights[strip].load(shared.weights[units % kWeightStages][wave * kStrips + strip]);
      weights[strip].prepare(row_offsets[strip]);
    }
    KD_UNROLL
    for (int i = 0; i < kSlabs * kStrips; ++i) {
      const int slab = i / kStrips, strip = i % kStrips;
      const bool starts_span = i % (kSpanSlabs * kStrips) == 0;
      weights[strip].decode(slabs[i % 2].fragments[0], slab);
      if (starts_span) shared.x_ring.await_full(spans++);
      const auto x = columns_of<kSlab>(shared.x[(spans - 1) % kStages], slab % kSpanSlabs * kSlab);
      start_product<true>(sums[strip], slabs[i % 2], transposed(x));
      if (i == (kTrial & 1 ? kSlabs * kStrips - 1 : 0)) {
        if (!(kTrial & 1)) finish_shared_accesses();
        sync_wave();
        shared.weight_ring.release(units++);
      }
      wait_products<1>();  // That frees the other slab, and the span before.
      if (starts_span && (i > 0 || follows_another)) shared.x_ring.release(spans - 2);
    }
  }

  KD_DEVICE Letter& letter(int sender) const {
    return reinterpret_cast<Letter*>(&shared + 1)[wave / kSplit * (kSplit - 1) + sender];
  }
  KD_DEVICE float& sum_at(int chunk, int e) {
    return sums[chunk / (kChunks / kStrips)].fragments[0][chunk % (kChunks / kStrips) / 2][chunk % 2 * 4 + e];
  }

  KD_DEVICE void send_sums() {
    const int owner = wave % kSplit;
    Letter& own = letter(own_rank() - (own_rank() > owner));
    KD_UNROLL
    for (int i = 0; i < kChunks; ++i)
      send(owner, &own[i][lane_id()], {{sum_at(i, 0), sum_at(i, 1), sum_at(i, 2), sum_at(i, 3)}},
           &shared.mailbox);
  }

  KD_DEVICE void add_letters() {
    await_mail(&shared.mailbox);
    KD_UNROLL
    for (int i = 0; i < (kSplit - 1) * kChunks; ++i) {
      const Chunk chunk = letter(i / kChunks)[i % kChunks][lane_id()];
      KD_UNROLL
      for (int e = 0; e < 4; ++e) sum_at(i % kChunks, e) += chunk[e];
    }
  }

  const Params& p;
  Shared& shared;
  const int wave;
  u32 units = 0, spans = 0;  // Those taken so far, over all tiles.
  float row_offsets[kStrips][Unit::kRows];
  Slabs<1> slabs[2];
  Sums<1> sums[kStrips];
};

KD_KERNEL(gemm_hopper) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int wave = uniform(wave_id());
  if (wave == 0 && elect_lane()) {
    prefetch_map(p.x_map);
    shared.x_ring.init();
    shared.weight_ring.init();
    const int letters = ceil_div(kConsumerWaves - own_rank(), kSplit) * (kSplit - 1);
    if (kSplit > 1) open_mailbox(&shared.mailbox, letters * sizeof(Letter));
    publish_barriers();
  }
  if (kPrefetch > 0 && wave == 1 && lane_id() < kBlockTiles) {
    const Place place = place_of<kBlockRows>(p, u32(block_x()) / kSplit);
    const int first = first_unit_of(p, own_rank(), kSplit), end = first_unit_of(p, own_rank() + 1, kSplit);
    prefetch_range(unit_at(p, place.first_row / kTileRows + lane_id(), first),
                   min(kPrefetch, end - first) * kBytes);
  }
  sync_block();
  if (kSplit > 1) announce_block();
  await_previous_launch();
  if (!(kTrial & 4)) allow_next_launch();

  if (wave < 4) {
    shrink_registers<kProducerRegisters>();
    if (wave == 0 && elect_lane()) produce_weights(p, shared);
    if (wave == 1 && elect_lane()) produce_x(p, shared);
    sync_wave();
    if (kSplit > 1) await_blocks();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer consumer(p, shared, wave - 4);
    for_each_tile(p, [&](Place place, int first, int end) { consumer.compute(place, first, end); });
  }
}

}  // namespace kd::gemv
