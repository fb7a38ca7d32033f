// The producer of hopper.cpp: it finds the block's jobs and loads their tiles.
//
// It is one thread. With kPaged it is a wave, whose lanes each copy a piece: `piece_keys` keys of one page.
#pragma once

#include "fmha/hopper_buffers.h"

namespace kd::fmha {

KD_DEVICE bool is_leader() { return !kPaged || lane_id() == 0; }

KD_DEVICE Job job_of(const Params& p, const Work& work) {
  const Range keys = keys_of_rows(p, work, work.first_row, kBlockM);
  // A tile holds whole pieces, and the copy engine starts a row of column-major V on a multiple of 16 bytes.
  const int multiple = kPaged ? p.piece_keys : kColumnMajorV ? 8 : 1;
  const int end = (keys.end + multiple - 1) & -multiple;
  const Range share = share_of(p, work, max(ceil_div(end - keys.begin, kBlockN), 0));
  // With nothing to see, one tile that is wholly masked keeps the pipeline uniform.
  if (share.end == share.begin) return {work, -kBlockN, 1};
  return {work, end - (share.begin + 1) * kBlockN, share.end - share.begin};
}

// This lane's piece of a tile.
//
// A paged map has one piece of rows, and a batch for each token: the piece that ends just before it. So the
// box that starts `valid` rows before that end has the sequence's keys, then zeros instead of the page's
// rest.
struct Piece {
  int page, end, valid;
};

KD_DEVICE Piece piece_of(const Params& p, const Work& work, int first_key) {
  const int key = first_key + lane_id() * p.piece_keys;
  if (!kPaged || key < 0 || key >= first_key + kBlockN) return {};
  const int entry = p.page_size.divide(key), valid = min(work.seqlen_k - key, p.piece_keys);
  const int page = p.block_table[work.batch * p.block_table_strides[0] + entry * p.block_table_strides[1]];
  return {clamp(page, 0, p.last_page), key - entry * p.page_size.value + valid, valid};
}

template <bool kByColumn, class Tile>
KD_DEVICE void load_keys(const Params& p, const Work& work, int first_key, const Piece& piece,
                         const TensorMap& map, int page_rows, Tile& tile, Barrier& filled) {
  if constexpr (kPaged) sync_wave();  // No lane is still waiting for the buffer's last phase.
  if (is_leader()) filled.arrive_and_expect(sizeof(Tile));
  const int head = kv_head(p, work);
  if constexpr (kPaged) {
    sync_wave();
    const int to_row = lane_id() * p.piece_keys;
    if (to_row < kBlockN)
      tile.load(map, filled, piece.page * page_rows + piece.end, head, p.piece_keys - piece.valid, 0, to_row);
    sync_wave();
  } else {
    // A packed map has a batch for every token that a sequence could start at.
    const int batch = p.cu_seqlens_k ? work.k_start : work.batch;
    tile.load(map, filled, batch, head, kByColumn ? 0 : first_key, kByColumn ? first_key : 0);
  }
}

KD_DEVICE int query_batch(const Params& p, const Work& work) { return p.cu_seqlens_q ? 0 : work.batch; }

// Hands job number `n` to the consumers, with its queries.
KD_DEVICE void publish(const Params& p, Shared& shared, const Job& job, u32 n) {
  Barrier& filled = shared.query_ring.await_empty(n);
  shared.jobs[n % kQueryStages] = job;
  if (kGroupedRows || job.tiles == 0) return filled.arrive();
  filled.arrive_and_expect(sizeof(QueryTile));
  const Work& work = job.work;
  shared.queries[n % kQueryStages].load(p.q_map, filled, query_batch(p, work), work.head,
                                        work.q_start + work.first_row, 0);
}

// Takes the block's own item, then whichever is next, until none is left.
KD_DEVICE void produce(const Params& p, Shared& shared) {
  const Tickets tickets = {p.tickets, p.items};
  u32 jobs = 0, tiles = 0;
  for (int item = block_x(); item < p.items;) {
    Work work;
    if (find_work(p, item, work)) {
      const Job job = job_of(p, work);
      if (kQueryStages == 1 && !kQueriesInRegisters && is_leader()) {  // Their only buffer is free late.
        KD_UNROLL
        for (int i = 0; i < QueryTile::kCount; ++i) {
          prefetch_box(p.q_map, query_batch(p, work), work.head, work.q_start + work.first_row,
                       i * QueryTile::kWidth);
        }
      }
      KD_NO_UNROLL
      for (int tile = 0, key = job.first_key; tile < job.tiles; ++tile, ++tiles, key -= kBlockN) {
        const Piece piece = piece_of(p, work, key);
        load_keys<false>(p, work, key, piece, p.k_map, p.k_page_rows, shared.keys[tiles % kStages],
                         shared.key_ring.await_empty(tiles));
        if (tile == 0 && is_leader()) publish(p, shared, job, jobs);
        load_keys<kColumnMajorV>(p, work, key, piece, p.v_map, p.v_page_rows, shared.values[tiles % kStages],
                                 shared.value_ring.await_empty(tiles));
      }
      ++jobs;
    }
    if (p.tickets && is_leader()) {
      if (item == block_x()) tickets.join();
      item = tickets.draw();
    }
    item = grid_x() + (kPaged ? uniform(item) : item);
  }
  if (is_leader()) publish(p, shared, {}, jobs);
}

}  // namespace kd::fmha
