// wgmma cannot multiply fp8 by 16-bit values. So in prefill from an fp8 cache, one more warpgroup stands
// between the producer of hopper.cpp and its consumers, and widens each tile. It knows nothing of jobs.
#pragma once

#include "arch/fp8.h"
#include "fmha/forward/hopper_buffers.h"

namespace kd::fmha {

// A thread takes runs of 8 values. Half a wave reads two rows that the swizzle puts in different banks.
template <class Wide, class Narrow>
KD_DEVICE void widen(Wide& to, const Narrow& from) {
  constexpr int kRowsAtOnce = kWarpgroupSize / 8, kRuns = Wide::kRows / kRowsAtOnce * Wide::kPanels;
  constexpr int kRunsAtOnce = 8;
  const u32 thread = thread_id() % kWarpgroupSize, run = thread % 8;
  const u32 row = thread / 64 * 8 + thread / 8 % 2 * 4 + thread / 16 % 4, swizzle = row % 8 * 16;
  const auto place = [&](auto& tile, int i) {
    const int first_row = i / Wide::kPanels * kRowsAtOnce, first_column = i % Wide::kPanels * 64;
    const u32 within = tile.offset(row, first_column % tile.kPanelColumns + run * 8) ^ swizzle;
    return tile.bytes + within +
           tile.offset(first_row, first_column / tile.kPanelColumns * tile.kPanelColumns);
  };
  Vec<u32, 2> runs[kRuns];  // The loads stay some runs ahead of the stores.
  KD_UNROLL
  for (int i = -kRunsAtOnce; i < kRuns; ++i) {
    if (i >= 0) store(place(to, i), widen8<Element>(runs[i][0], runs[i][1]));
    if (i + kRunsAtOnce < kRuns) runs[i + kRunsAtOnce] = load<Vec<u32, 2>>(place(from, i + kRunsAtOnce));
  }
}

// By the thread that initialises the other barriers.
KD_DEVICE void prepare_widener(Shared& shared) {
  operands_in(shared).key_ring.init();
  operands_in(shared).value_ring.init();
  for (bool& end : shared.ends) end = false;
}

// By the producer, after its last tile.
KD_DEVICE void stop_widener(Shared& shared, int wave, u32 tiles) {
  Barrier& full = shared.key_ring.await_empty(tiles);
  if (kPaged) sync_wave();  // No lane is still waiting for the buffer's last phase.
  if (kPaged && !elect_lane()) return;
  if (wave == 0) shared.ends[tiles % kStages] = true;
  full.arrive();
}

KD_DEVICE void run_widener(Shared& shared) {
  auto& wide = operands_in(shared);
  const auto pass_on = [](u32 tile, auto& from, auto& from_ring, auto& to, auto& to_ring) {
    to_ring.await_empty(tile);
    if constexpr (kWidens) widen(to[tile % kOperandStages], from[tile % kStages]);
    finish_shared_accesses();
    to_ring.announce(tile);
    from_ring.release(tile);
  };
  for (u32 tile = 0;; ++tile) {
    shared.key_ring.await_full(tile);
    if (uniform(shared.ends[tile % kStages])) return;
    pass_on(tile, shared.keys, shared.key_ring, wide.keys, wide.key_ring);
    shared.value_ring.await_full(tile);
    pass_on(tile, shared.values, shared.value_ring, wide.values, wide.value_ring);
  }
}

}  // namespace kd::fmha
