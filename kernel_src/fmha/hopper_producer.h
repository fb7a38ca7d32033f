// The producer of hopper.cpp: one thread that finds the block's jobs and loads their tiles.
#pragma once

#include "fmha/hopper_buffers.h"

namespace kd::fmha {

KD_DEVICE Job job_of(const Params& p, const Work& work) {
  const Range keys = keys_of_rows(p, work, work.first_row, kBlockM);
  // The copy engine starts its rows on multiples of 16 bytes. Decoding is faster on whole cache lines.
  constexpr int kMultiple = !kColumnMajorV ? 1 : kCanSplit ? 64 : 8;
  const int end = ceil_div(keys.end, kMultiple) * kMultiple;
  const Range share = share_of(p, work, max(ceil_div(end - keys.begin, kBlockN), 0));
  // With nothing to see, one tile that is wholly masked keeps the pipeline uniform.
  if (share.end == share.begin) return {work, -kBlockN, 1};
  return {work, end - (share.begin + 1) * kBlockN, share.end - share.begin};
}

// The maps of packed K and V have a batch for every token that a sequence could start at.
KD_DEVICE int key_batch(const Params& p, const Work& work) {
  return p.cu_seqlens_k ? work.k_start : work.batch;
}

// A block may start while the launch ahead is ending and memory has time to spare. Lengths that it reads this
// early may be stale, which only wastes the hint.
KD_DEVICE void prefetch_first_tiles(const Params& p) {
  Work work;
  if (!find_work(p, block_x(), work)) return;
  const Job job = job_of(p, work);
  const int batch = key_batch(p, work), head = kv_head(p, work);
  for (int tile = 0, key = job.first_key; tile < min(job.tiles, kPrefetchTiles); ++tile, key -= kBlockN) {
    KeyTile::prefetch(p.k_map, batch, head, key, 0);
    ValueTile::prefetch(p.v_map, batch, head, kColumnMajorV ? 0 : key, kColumnMajorV ? key : 0);
  }
}

// It takes the block's own item, then whichever is next, until none is left.
KD_DEVICE void produce(const Params& p, Shared& shared) {
  const Tickets tickets = {p.tickets, p.items};
  u32 jobs = 0, tiles = 0;
  for (int item = block_x(); item < p.items;) {
    Work work;
    if (find_work(p, item, work)) {
      const Job job = job_of(p, work);
      const int q_batch = p.cu_seqlens_q ? 0 : work.batch, q_row = work.q_start + work.first_row;
      const int batch = key_batch(p, work), head = kv_head(p, work);
      if (kQueryStages == 1 && !kQueriesInRegisters)
        QueryTile::prefetch(p.q_map, q_batch, work.head, q_row, 0);
      KD_NO_UNROLL
      for (int tile = 0, key = job.first_key; tile < job.tiles; ++tile, ++tiles, key -= kBlockN) {
        shared.keys[tiles % kStages].load(p.k_map, shared.key_ring.await_empty(tiles), batch, head, key, 0);
        if (tile == 0) {
          Barrier& filled = shared.query_ring.await_empty(jobs);
          shared.jobs[jobs % kQueryStages] = job;
          if constexpr (kGroupedRows) {
            filled.arrive();
          } else {
            shared.queries[jobs % kQueryStages].load(p.q_map, filled, q_batch, work.head, q_row, 0);
          }
          ++jobs;
        }
        shared.values[tiles % kStages].load(p.v_map, shared.value_ring.await_empty(tiles), batch, head,
                                            kColumnMajorV ? 0 : key, kColumnMajorV ? key : 0);
      }
    }
    if (p.tickets && item == block_x()) tickets.join();
    item = grid_x() + (p.tickets ? tickets.draw() : item);
  }
  Barrier& filled = shared.query_ring.await_empty(jobs);
  shared.jobs[jobs % kQueryStages].tiles = 0;
  filled.arrive();
}

}  // namespace kd::fmha
