// The waves that serve the consumers of hopper.cpp: one finds jobs, one loads tiles, and two write dQ.
#pragma once

#include "fmha/backward/hopper_buffers.h"

namespace kd::fmha {

// Where TMA finds the tile from a sequence's token `first` on. The map of a packed tensor has a batch that
// ends at each token, so what follows the sequence reads as zero there too.
template <class Tile>
KD_DEVICE Coordinates tile_at(const Params& p, int batch, int head, int start, int length, int first) {
  const int rows = min(length - first, Tile::kRows);
  return {p.cu_seqlens_q ? start + first + rows : batch, head, p.cu_seqlens_q ? Tile::kRows - rows : first,
          0};
}

KD_DEVICE void load_queries(const Params& p, Shared& shared, const Work& work, u32 n) {
  const auto at = tile_at<QueryTile>(p, work.batch, work.head, work.q_start, work.seqlen_q, work.first_row);
  const int tile = row_tile(p, work, work.head, work.first_row);
  Barrier& full = shared.query_ring.await_empty(n);
  shared.q[n % kStages].load(p.q_map, at, full);
  shared.dout[n % kStages].load(p.dout_map, at, full);
  full.arrive_and_expect(sizeof(Statistics));
  copy_box(&shared.statistics[n % kStages], p.statistics_map, full, 0, tile, 0, 0);
}

KD_DEVICE void load_keys(const Params& p, Shared& shared, const KeyWork& keys, u32 n) {
  const auto at = tile_at<KeyTile>(p, keys.batch, keys.head, keys.k_start, keys.seqlen_k, keys.first_key);
  KeyTile::prefetch(p.k_map, at), KeyTile::prefetch(p.v_map, at);  // Their only buffers are free late.
  Barrier& full = shared.key_ring.await_empty(n);
  shared.k.load(p.k_map, at, full);
  shared.v.load(p.v_map, at, full);
}

// By one thread. Even a block's first item is drawn, so whoever has an earlier turn at a dQ is running.
KD_DEVICE void draw_jobs(const Params& p, Shared& shared) {
  for (u32 n = 0;; ++n) {
    Barrier& full = shared.job_ring.await_empty(n);
    KeyWork keys = {};
    int item;
    do item = atomic_add(p.item_counter, 1);
    while (item < p.items && !find_keys(p, kSparse ? item_in_turn(p, item) : item, keys));
    shared.job = {keys, item < p.items};
    full.arrive();
    if (item >= p.items) return;
  }
}

// By a wave. It holds each job to its last load, so that the next is drawn only when it can start.
KD_DEVICE void load_jobs(const Params& p, Shared& shared) {
  KeyWork keys;
  for (u32 jobs = 0, key_tiles = 0, n = 0; take_job(shared, jobs, keys); shared.job_ring.release(jobs++)) {
    Walk step(p, keys);
    if (step.done()) continue;
    if (elect_lane()) load_queries(p, shared, step.work, n), load_keys(p, shared, keys, key_tiles);
    sync_wave();
    KD_NO_UNROLL
    for (++key_tiles, ++n, step = step.next(p); !step.done(); ++n, step = step.next(p)) {
      if (elect_lane()) load_queries(p, shared, step.work, n);
      sync_wave();
    }
  }
}

// By one thread. A dQ that is not staged, it only lets the consumers add in its turn.
KD_DEVICE void write_dq(const Params& p, Shared& shared, const KeyWork& keys, const Work& work, u32 n) {
  const int tile = row_tile(p, keys, work.head, work.first_row);
  Barrier& done = shared.dq_ring.empty[n % 2];
  if (kDeterministic) await_own_turn(p, keys, work, tile);
  if (!kStagedDq) done.arrive();
  shared.dq_ring.await_full(n);
  if (kStagedDq) {
    if (kDeterministic) finish_global_accesses();
    add_range(dq_totals_of(p, tile).data, shared.dq, sizeof shared.dq);
    commit_stores(), wait_stores<0>();
    done.arrive();
    if (kDeterministic) finish_stores(), finish_global_accesses();
  }
  if (kDeterministic) end_turn(p.turns + tile, turn_of(keys));
}

// Waiting for a turn, adding and passing it on can take longer than a step. So two waves take every other.
KD_DEVICE void write_jobs(const Params& p, Shared& shared, int writer) {
  KeyWork keys;
  for (u32 jobs = 0, n = 0; take_job(shared, jobs, keys);) {
    shared.job_ring.release(jobs++);
    KD_NO_UNROLL
    for (Walk step(p, keys); !step.done(); step = step.next(p), ++n) {
      if (n % 2 == writer && elect_lane()) write_dq(p, shared, keys, step.work, n);
      sync_wave();
    }
  }
}

}  // namespace kd::fmha
