// Column-major V in hopper.cpp, where its rows or its tiles do not start on multiples of 16 bytes.
//
// The copy engine starts only on those. But rows that are 8 apart miss them by the same skew, so it brings
// each of these 8 classes into a staging buffer, from the multiple before the tile. The producer's idle waves
// (the movers) then transpose them into a row-major tile: there a key is a row, whose address takes up any
// skew.
//
// A class's 8 columns stay side by side, so the sums are in another order: kByClass in epilogue.h.
#pragma once

#include "arch/hints.h"
#include "fmha/hopper_buffers.h"

namespace kd::fmha {

// A strip is the 8 rows that a class has in a panel. They come class by class, 8 to a buffer, and where that
// works out a class is one box: a box takes some 50 cycles to start, however small.
constexpr int kClasses = 8, kPanels = ValueTile::kCount, kStripsInBox = 8 % kPanels == 0 ? kPanels : 1;
constexpr int kNoMoreKeys = -2 * kBlockN;
// Such movers are short of registers: they unroll less, and `pinned` keeps addresses from being hoisted.
constexpr bool kFrugal = kCanSplit || kHasBias || kStripsInBox < kPanels;

// Where the tile starts in a row of V's map, which holds a row of each class.
KD_DEVICE int strip_start(const Params& p, u32 strip, int first_key) {
  return strip / kPanels * p.v_pitch + first_key;
}

// These three are for one thread.
template <class Staging>
KD_DEVICE void stage_values(const Params& p, Staging& staging, u32 tile, int batch, int head, int first_key) {
  [[maybe_unused]] constexpr int kUnrolled = kStripsInBox < kPanels ? 1 : 8;  // Many boxes would spill.
#pragma unroll kUnrolled
  for (int part = 0; part < kPanels; ++part) {
    const u32 n = tile * kPanels + part, slot = n % Staging::kSlots;
    Barrier& filled = staging.ring.await_empty(n);
    staging.first_keys[slot] = first_key;
    filled.arrive_and_expect(sizeof(Strips));
#pragma unroll kUnrolled
    for (int strip = 8 * part; strip < 8 * part + 8; strip += kStripsInBox) {
      copy_box(staging.buffers[slot][strip % 8], p.v_map, filled, batch, head, strip % kPanels * 8,
               strip_start(p, strip, first_key) & -8);
    }
  }
}

template <class Staging>
KD_DEVICE void end_staging(Staging& staging, u32 tiles) {
  const u32 n = tiles * kPanels;
  Barrier& filled = staging.ring.await_empty(n);
  staging.first_keys[n % Staging::kSlots] = kNoMoreKeys;
  filled.arrive();
}

KD_DEVICE void prefetch_strips(const Params& p, int batch, int head, int first_key) {
  KD_UNROLL
  for (int strip = 0; strip < kClasses * kPanels; strip += kStripsInBox)
    prefetch_box(p.v_map, batch, head, strip % kPanels * 8, strip_start(p, strip, first_key) & -8);
}

// One mover's share of four strips. The movers take their runs of 8 keys in turn.
//
// The first and the last run stick out of the tile, and every lane must store somewhere. Such a key goes
// where its lane stores again later.
class Move {
 public:
  KD_DEVICE Move(const Params& p, int mover, Strips& from, ValueTile& to, u32 first_strip, int first_key)
      : mover(mover) {
    const u32 lane = u32(kFrugal ? pinned(thread_id()) : thread_id()) % kWaveSize;
    const u32 strip = first_strip + lane / 8, row = lane % 8;
    key = mover * 8 + row - (strip_start(p, strip, first_key) & 7);
    source = from[first_strip % 8 + lane / 8][row] + mover * 8;
    target = to.bytes[strip % kPanels] + key * 128 + (strip / kPanels ^ (key & 7)) * 16;  // Swizzled.
  }

  // A trip to shared memory is slow while wgmma runs, so many loads go at once.
  KD_DEVICE void transpose() const {
    KD_UNROLL
    for (int first = 0; first < kTurns; first += kAtOnce) {
      Vec<u32, 4> runs[kAtOnce];
      KD_UNROLL
      for (int i = first; i < min(first + kAtOnce, kTurns); ++i)
        runs[i - first] = load_matrices<true>(source + source_offset(turn(i)));
      KD_UNROLL
      for (int i = first; i < min(first + kAtOnce, kTurns); ++i)
        store_matrices(place(turn(i)), runs[i - first]);
    }
  }

  KD_DEVICE void clear(int keys) const {
    sync_wave();
    KD_NO_UNROLL
    for (int step = 0; step < kTurns * kStep; step += kStep) {
      if (u32(key + step) < u32(keys)) store(target + step * 128, Vec<u32, 4>{});
    }
  }

 private:
  static constexpr int kStep = kMovers * 8, kTurns = (kBlockN + 8 + kStep - 1) / kStep;
  static constexpr int kAtOnce = kRoomyMovers ? 6 : kFrugal ? 2 : 3;
  static_assert(kTurns > 2 || !kStagedV, "the turns at the edges need one between them");

  // The two at the edges come first.
  static KD_DEVICE constexpr int turn(int i) { return (i + kTurns - 1) % kTurns; }

  // A mover that has no run for its last turn reads the tile's last, and all its keys stick out.
  KD_DEVICE int source_offset(int turn) const {
    return turn < kTurns - 1 ? turn * kStep : min(turn * kStep, kBlockN - mover * 8);
  }

  KD_DEVICE char* place(int turn) const {
    const int moved = turn == 0 ? key < 0 : turn == kTurns - 1 ? -(key + turn * kStep >= kBlockN) : 0;
    return target + (turn + moved) * kStep * 128;
  }

  int mover, key;
  const Element* source;
  char* target;
};

template <class Staging>
KD_DEVICE void move_values(const Params& p, Shared& shared, Staging& staging, int mover) {
  [[maybe_unused]] constexpr int kUnrolled = kFrugal ? 1 : 4;
  for (u32 tile = 0;; ++tile) {
    staging.ring.await_filled(tile * kPanels);
    const int first_key = uniform(staging.first_keys[tile * kPanels % Staging::kSlots]);
    if (first_key == kNoMoreKeys) return;
    Barrier& filled = shared.value_ring.await_empty(tile);
#pragma unroll kUnrolled
    for (u32 part = 0; part < kPanels; ++part) {
      const u32 n = tile * kPanels + part;
      if (part > 0) staging.ring.await_filled(n);
#pragma unroll kUnrolled
      for (u32 half = 0; half < 2; ++half) {
        const u32 strip = 8 * part + 4 * half;
        const Move move(p, mover, staging.buffers[n % Staging::kSlots], shared.values[tile % kStages], strip,
                        first_key);
        move.transpose();
        // Before the sequence lies another row, which may hold NaN.
        if (first_key < 0) move.clear(-pinned(first_key));
      }
      staging.ring.release(n);  // The loads have ended, since their results are being stored.
      sync_wave();
    }
    finish_shared_accesses();
    filled.arrive();
    sync_wave();  // Else the compiler takes the loop for divergent, and uses no scalar registers.
  }
}

}  // namespace kd::fmha
