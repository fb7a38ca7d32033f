// Combines values over the threads that share a row: part of a wave, several waves, or a cluster's blocks.
// Each reduction has shared memory of its own, so one barrier serves a stage.
#pragma once

#include "arch/cluster.h"
#include "reduce/params.h"

namespace rows {

constexpr int kWaves = kThreads / kWaveSize;
constexpr bool kClustered = kCluster > 1;
static_assert(kHasClusters || !kClustered);

KD_DEVICE Mailbox* mailbox(int stage) { return reinterpret_cast<Mailbox*>(shared_memory()) + stage; }
KD_DEVICE float* slots(int reduction) {
  return reinterpret_cast<float*>(mailbox(kStages)) + reduction * kWaves * kCluster;
}
static_assert(kStages * sizeof(Mailbox) + kReductions * kWaves * kCluster * sizeof(float) <= kExchangeBytes);

// Over groups of `lanes` neighbours, a power of two; at most a wave.
template <int kMask = 1, int N, class Combine>
KD_DEVICE void combine_lanes(float (&totals)[N], int lanes, Combine combine) {
  if constexpr (kMask < kWaveSize) {
    if (kMask >= lanes) return;
    KD_UNROLL
    for (int r = 0; r < N; ++r) totals[r] = combine(r, totals[r], shuffle_xor<kMask>(totals[r]));
    combine_lanes<kMask * 2>(totals, lanes, combine);
  }
}

// Over groups of `lanes` threads, a power of two. The stage's first reduction is kFirst.
template <int kFirst, int N, class Combine>
KD_DEVICE void combine_threads(float (&totals)[N], int lanes, Combine combine) {
  combine_lanes(totals, lanes, combine);
  if (lanes <= kWaveSize) return;
  KD_UNROLL
  for (int r = 0; r < N; ++r) {
    if (lane_id() == 0) slots(kFirst + r)[wave_id()] = totals[r];
  }
  sync_block();
  const int waves = u32(lanes) / kWaveSize;
  KD_UNROLL
  for (int r = 0; r < N; ++r) totals[r] = slots(kFirst + r)[(wave_id() & -waves) + (lane_id() & (waves - 1))];
  combine_lanes(totals, waves, combine);
}

// Every wave sends its totals to every block, so no block waits for a second round.
template <int kStage, int kFirst, int N, class Combine>
KD_DEVICE void combine_cluster(float (&totals)[N], const float (&identities)[N], int rank, Combine combine) {
  combine_lanes(totals, kWaveSize, combine);
  if (kStage == 0) await_blocks();
  KD_UNROLL
  for (int r = 0; r < N; ++r) {
    float* slot = slots(kFirst + r) + rank * kWaves + wave_id();
    if (lane_id() < kCluster) send(lane_id(), slot, totals[r], mailbox(kStage));
  }
  await_mail(mailbox(kStage));
  KD_UNROLL
  for (int r = 0; r < N; ++r) {
    totals[r] = identities[r];
    KD_UNROLL
    for (int first = 0; first < kCluster * kWaves; first += kWaveSize) {
      const int slot = first + lane_id();
      if (slot < kCluster * kWaves) totals[r] = combine(r, totals[r], slots(kFirst + r)[slot]);
    }
  }
  combine_lanes(totals, kWaveSize, combine);
}

}  // namespace rows
