// Quantized weights times many vectors, on Hopper.
//
// One producer brings x into shared memory, and another the packed weights. A consumer warpgroup takes its
// rows' codes from there, and decodes a slab of them in registers while wgmma multiplies the slab before.
// Together they are a team.
//
// Blocks stay, and take tile after tile. Where there are too few tiles, the teams of a cluster share one
// instead, each with a part of K. They send each wave's sums to one team, which adds them in order.
#include "arch/cluster.h"
#include "arch/streaming.h"
#include "gemv/gemm/weights.h"
#include "tile/warpgroup.h"

namespace kd::gemv {

KD_CONSTANT(kTeamWaves, 8);     // Its consumers.
KD_CONSTANT(kTeams, 1);         // Of a block.
KD_CONSTANT(kParts, 1);         // The teams of a cluster.
KD_CONSTANT(kSpan, 64);         // The columns of a stage of x. With 256, ptxas would wait for each wgmma.
KD_CONSTANT(kWeightStages, 2);  // Of one unit each.

struct Params : Tiling {
  TensorMap x_map;
};

constexpr int kTiles = kTeamWaves * kStrips, kRows = kTiles * kTileRows, kBytes = kUnitBytes<Format>;

// The consumers share what the producers' warpgroup leaves of the registers that the block starts with.
constexpr int kConsumers = kTeams * kTeamWaves / 4, kProducerRegisters = 32;
constexpr int kBlockRegisters = min(512 / (kConsumers + 1) / 8 * 8, 248) * (kConsumers + 1);
constexpr int kConsumerRegisters = min((kBlockRegisters - kProducerRegisters) / kConsumers / 8 * 8, 248);

using Chunk = Vec<float, 4>;
constexpr int kChunks = kStrips * sizeof(Sums<1>) / sizeof(Chunk);
using Letter = Chunk[kChunks][kWaveSize];                              // A wave's sums.
constexpr int kLetters = ceil_div(kTeamWaves, kParts) * (kParts - 1);  // To one team, at the most.

struct Team {
  SharedTile<Element, kVectors, kSpan, Swizzled<>> x[kStages];
  alignas(16) u8 weights[kWeightStages][kTiles][kBytes];
  Ring<kStages, kTeamWaves> x_ring;
  Ring<kWeightStages, kTeamWaves> weight_ring;
  Mailbox mailbox;
};
// The letters follow the teams.
KD_SHARED_BYTES(kTeams * (sizeof(Team) + kLetters * sizeof(Letter)));

KD_DEVICE Team& team_of(int part) { return reinterpret_cast<Team*>(shared_memory())[u32(part) % kTeams]; }
KD_DEVICE int part_of(int team) { return (u32(block_x()) * kTeams + team) % kParts; }
KD_DEVICE u32 first_tile() { return u32(block_x()) / (kParts / kTeams); }

// Calls visit(place, first unit, end unit) for each tile of this block.
template <class Visit>
KD_DEVICE void for_each_tile(const Params& p, int part, Visit visit) {
  const int first = first_unit_of(p, part, kParts), end = first_unit_of(p, part + 1, kParts);
  u32 tile = first_tile();
  KD_NO_UNROLL
  do visit(place_of<kRows>(p, tile), first, end);
  while (kParts == 1 && (tile += grid_x()) < u32(p.row_blocks * p.passes.value));
}

KD_DEVICE void produce_weights(const Params& p, int part) {
  Team& team = team_of(part);
  u32 n = 0;
  for_each_tile(p, part, [&](Place place, int first, int end) {
    KD_NO_UNROLL
    for (int unit = first; unit < end; ++unit, ++n) {
      Barrier& full = team.weight_ring.await_empty(n);
      full.arrive_and_expect(kTiles * kBytes);
      KD_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const u8* from = unit_at(p, place.first_row / kTileRows + tile, unit);
        copy_range(team.weights[n % kWeightStages][tile], from, kBytes, full);
      }
    }
  });
}

KD_DEVICE void produce_x(const Params& p, int part) {
  Team& team = team_of(part);
  u32 n = 0;
  for_each_tile(p, part, [&](Place place, int first, int end) {
    KD_NO_UNROLL
    for (int k = first * kUnit; k < end * kUnit; k += kSpan, ++n)
      team.x[n % kStages].load(p.x_map, {0, 0, place.first_vector, k}, team.x_ring.await_empty(n));
  });
}

class Consumer {
 public:
  KD_DEVICE Consumer(const Params& p, int part, int wave)
      : p(p), team(team_of(part)), part(part), wave(wave) {}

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
    team.x_ring.release(spans - 1);
    if constexpr (kParts > 1) {
      await_blocks();
      if (owner() != part) return send_sums();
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
    team.weight_ring.await_full(units);
    KD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      weights[strip].load(team.weights[units % kWeightStages][wave * kStrips + strip]);
      weights[strip].prepare(row_offsets[strip]);
    }
    KD_UNROLL
    for (int i = 0; i < kSlabs * kStrips; ++i) {
      const int slab = i / kStrips, strip = i % kStrips;
      const bool starts_span = i % (kSpanSlabs * kStrips) == 0;
      weights[strip].decode(slabs[i % 2].fragments[0], slab);
      if (starts_span) team.x_ring.await_full(spans++);
      const auto x = columns_of<kSlab>(team.x[(spans - 1) % kStages], slab % kSpanSlabs * kSlab);
      start_product<true>(sums[strip], slabs[i % 2], transposed(x));
      if (i == 0) {
        finish_shared_accesses();
        sync_wave();
        team.weight_ring.release(units++);
      }
      wait_products<1>();  // That frees the other slab, and the span before.
      if (starts_span && (i > 0 || follows_another)) team.x_ring.release(spans - 2);
    }
  }

  // The part that adds up this wave's rows, and its place for the sums of each other part.
  KD_DEVICE int owner() const { return u32(wave) % kParts; }
  KD_DEVICE Letter& letter(int other) const {
    Letter* letters = reinterpret_cast<Letter*>(&team_of(0) + kTeams);
    return letters[owner() % kTeams * kLetters + u32(wave) / kParts * (kParts - 1) + other];
  }
  KD_DEVICE float& sum_at(int chunk, int e) {
    constexpr int kPerStrip = kChunks / kStrips;
    return sums[chunk / kPerStrip].fragments[0][chunk % kPerStrip / 2][chunk % 2 * 4 + e];
  }

  KD_DEVICE void send_sums() {
    Letter& own = letter(part - (part > owner()));
    KD_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const Chunk chunk = {{sum_at(i, 0), sum_at(i, 1), sum_at(i, 2), sum_at(i, 3)}};
      send(owner() / kTeams, &own[i][lane_id()], chunk, &team_of(owner()).mailbox);
    }
  }

  KD_DEVICE void add_letters() {
    await_mail(&team.mailbox);
    KD_UNROLL
    for (int i = 0; i < (kParts - 1) * kChunks; ++i) {
      const Chunk chunk = letter(i / kChunks)[i % kChunks][lane_id()];
      KD_UNROLL
      for (int e = 0; e < 4; ++e) sum_at(i % kChunks, e) += chunk[e];
    }
  }

  const Params& p;
  Team& team;
  const int part, wave;
  u32 units = 0, spans = 0;  // Those taken so far, over all tiles.
  float row_offsets[kStrips][Unit::kRows];
  Slabs<1> slabs[2];
  Sums<1> sums[kStrips];
};

KD_DEVICE void open_barriers(int part) {
  Team& team = team_of(part);
  team.x_ring.init();
  team.weight_ring.init();
  const int owned = (kTeamWaves + kParts - 1 - part) / kParts;
  if (kParts > 1 && owned) open_mailbox(&team.mailbox, owned * (kParts - 1) * sizeof(Letter));
  publish_barriers();
}

// The first units can be on their way while the launch ahead ends.
KD_DEVICE void prefetch_weights(const Params& p, int part) {
  const int first = first_unit_of(p, part, kParts), units = first_unit_of(p, part + 1, kParts) - first;
  const int tile = place_of<kRows>(p, first_tile()).first_row / kTileRows + lane_id();
  if (lane_id() < kTiles) prefetch_range(unit_at(p, tile, first), min(units, 2) * kBytes);
}

KD_KERNEL(gemm_hopper) {
  static_assert(kTeams <= 2 && (kTeams == 1 || kParts > kTeams), "teams meet through a cluster");
  const int wave = uniform(wave_id());
  const int part = part_of(wave < 4 ? wave / 2 : (wave - 4) / kTeamWaves);
  const bool loads_x = wave < 2 * kTeams && wave % 2 == 0, loads_weights = wave < 2 * kTeams && wave % 2 == 1;
  if (loads_x && elect_lane()) prefetch_map(p.x_map), open_barriers(part);
  if (loads_weights) prefetch_weights(p, part);
  sync_block();
  if (kParts > 1) announce_block();
  await_previous_launch();
  allow_next_launch();

  if (wave < 4) {
    shrink_registers<kProducerRegisters>();
    if (loads_weights && elect_lane()) produce_weights(p, part);
    if (loads_x && elect_lane()) produce_x(p, part);
    sync_wave();
    if (kParts > 1) await_blocks();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer consumer(p, part, u32(wave - 4) % kTeamWaves);
    for_each_tile(p, part, [&](Place place, int first, int end) { consumer.compute(place, first, end); });
  }
}

}  // namespace kd::gemv
