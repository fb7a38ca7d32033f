// The producer of hopper.cpp finds the block's jobs and loads their tiles. It is one thread, or with kPaged a
// warpgroup.
#pragma once

#include "arch/atomic.h"
#include "fmha/forward/hopper_pages.h"
#include "fmha/forward/hopper_widener.h"

namespace kd::fmha {

// The thread that does what only one may.
KD_DEVICE bool is_leader(int wave) { return !kPaged || (wave == 0 && elect_lane()); }

// The splits of column-major V take its tiles in turn, so that together they read long runs of each row.
constexpr bool kInterleaved = kCanSplit && !kHasShares && kColumnMajorV;

// From one of a job's tiles to the next.
KD_DEVICE int key_step(const Params& p) { return kBlockN * (kInterleaved ? p.splits.value : 1); }

KD_DEVICE Job job_of(const Params& p, const Work& work) {
  const Range keys = keys_of_rows(p, work, work.first_row, kBlockM);
  // TMA starts its rows on multiples of 16 bytes. Decoding is faster on whole cache lines.
  const int multiple = kPaged ? p.piece_keys : !kColumnMajorV ? 1 : kCanSplit ? 64 : 8;
  const int end = (keys.end + multiple - 1) & -multiple;
  const Range share = share_of(p, work, {0, max(ceil_div(end - keys.begin, kBlockN), 0)});
  // With nothing to see, one tile that is wholly masked keeps the pipeline uniform.
  if (share.end == share.begin) return {work, -kBlockN, 1, 0};
  return {work, end - ((kInterleaved ? work.split : share.begin) + 1) * kBlockN, share.end - share.begin, 0};
}

// The first key of the next tile, when so many are `left`.
KD_DEVICE int listed_key(const Params& p, const Job& job, int left) {
  return decode(p.lines[job.line + left]).first;
}

// Only the tiles that the search has left. An empty line has one that is wholly masked.
KD_DEVICE Job thinned(const Params& p, Job job) {
  job.line = line_of(p, job.work);
  job.tiles = max(p.lines[job.line], 1);
  job.first_key = listed_key(p, job, job.tiles);
  return job;
}

// The maps of packed K and V have a batch for every token that a sequence could start at.
KD_DEVICE Coordinates keys_at(const Params& p, const Work& work, int key, bool by_column = false) {
  return {p.cu_seqlens_k ? work.k_start : work.batch, kv_head(p, work), by_column ? 0 : key,
          by_column ? key : 0};
}
KD_DEVICE Coordinates queries_at(const Params& p, const Work& work) {
  return {p.cu_seqlens_q ? 0 : work.batch, work.head, work.q_start + work.first_row, 0};
}

// Lengths and pages may be stale here, which only wastes the hint.
KD_DEVICE void prefetch_first_tiles(const Params& p, const Share& share) {
  Work work;
  if (!find_first_work(p, share, work)) return;
  const Job job = job_of(p, work);
  const int tiles = min(job.tiles, kPrefetchTiles);
  if constexpr (kPaged) {
    for (int row = piece_start(p); row < tiles * kBlockN; row += kWaveSize * p.piece_keys) {
      const Piece piece =
          piece_at<true>(p, work, job.first_key - row / kBlockN * key_step(p) + row % kBlockN);
      KeyTile::prefetch(p.k_map, {piece.page, kv_head(p, work), piece.row, 0});
      ValueTile::prefetch(p.v_map, {piece.page, kv_head(p, work), piece.row, 0});
    }
  } else {
    for (int tile = 0, key = job.first_key; tile < tiles; ++tile, key -= key_step(p)) {
      KeyTile::prefetch(p.k_map, keys_at(p, work, key));
      ValueTile::prefetch(p.v_map, keys_at(p, work, key, kColumnMajorV));
    }
  }
}

// Hands job number `n` to the consumers, with its queries.
KD_DEVICE void publish_job(const Params& p, Shared& shared, int wave, const Job& job, u32 n) {
  if (wave > 0) return;
  Barrier& full = shared.query_ring.await_empty(n);
  if (kPaged) sync_wave();  // No lane is still waiting for the buffer's last phase.
  if (!is_leader(wave)) return;
  shared.jobs[n % kQueryStages] = job;
  if (kGroupedRows || job.tiles == 0) return full.arrive();
  shared.queries[n % kQueryStages].load(p.q_map, queries_at(p, job.work), full);
}

// `jobs` and `tiles` count those that the block has loaded.
KD_DEVICE void load_job(const Params& p, Shared& shared, int wave, const Job& job, u32& jobs, u32& tiles) {
  const Work& work = job.work;
  const int head = kv_head(p, work);
  if (kQueryStages == 1 && !kQueriesInRegisters && is_leader(wave))  // Their only buffer is free late.
    QueryTile::prefetch(p.q_map, queries_at(p, work));
  Piece next = kPaged ? own_piece(p, work, job.first_key) : Piece{};  // Looked up a tile ahead.
  KD_NO_UNROLL
  for (int tile = 0, key = job.first_key, next_key; tile < job.tiles; ++tile, ++tiles, key = next_key) {
    next_key = kSparse ? listed_key(p, job, job.tiles - tile - 1) : key - key_step(p);
    KeyTile& keys = shared.keys[tiles % kStages];
    ValueTile& values = shared.values[tiles % kStages];
    const Piece piece = next;
    if (kPaged && tile + 1 < job.tiles) next = own_piece(p, work, next_key);
    if constexpr (kPaged) {
      load_pieces(p, wave, p.k_map, keys, shared.key_ring.await_empty(tiles), head, piece);
    } else {
      keys.load<kCanSplit>(p.k_map, keys_at(p, work, key), shared.key_ring.await_empty(tiles));
    }
    if (tile == 0) publish_job(p, shared, wave, job, jobs);
    Barrier& full = shared.value_ring.await_empty(tiles);
    if constexpr (kPaged) {
      const int spare = kDecodesFp8 ? 0 : key + kBlockN - work.seqlen_k;  // That one clears them itself.
      load_pieces(p, wave, p.v_map, values, full, head, piece, spare);
    } else if (kInterleaved && !p.v_on_lines) {  // The next tile needs the rest of a cache line.
      values.load(p.v_map, keys_at(p, work, key, kColumnMajorV), full);
    } else {
      values.load<kCanSplit>(p.v_map, keys_at(p, work, key, kColumnMajorV), full);
    }
  }
  ++jobs;
}

// The item after `item`, which is the block's turn number `turn`. It is listed for `recompute_own_rows`.
KD_DEVICE int draw_item(const Params& p, Shared& shared, int wave, int item, u32 turn) {
  int next = 0;
  if (is_leader(wave)) {
    p.next_items[item] = next = (kHasList ? 0 : grid_x()) + atomic_add(p.item_counter, 1);
    if (kPaged) shared.drawn_items[turn % 2] = next;
  }
  if (!kPaged) return next;
  sync_wave();
  wait_at(1 + kConsumers, kWarpgroupSize);
  return uniform(shared.drawn_items[turn % 2]);
}

// The block's share; or its own item, and then whichever is next. A block that waits for decodes to leave its
// multiprocessor has no item of its own, so that none waits with it.
template <class Draw, class Visit>
KD_DEVICE void for_each_job(const Params& p, const Share& share, Draw drawn_after, Visit visit) {
  Cursor at = first_cursor(p, share);
  if (kHasList) at.item = drawn_after(p.items + block_x());
  while (is_inside(p, share, at)) {
    Work work;
    if (take_work(p, share, at, work)) visit(job_of(p, work));
    if (!kHasShares) at.item = p.item_counter ? drawn_after(at.item) : at.item + grid_x();
    if (kPaged) sync_wave();  // Else the compiler takes the loop for divergent.
  }
}

KD_DEVICE void produce(const Params& p, Shared& shared, int wave) {
  u32 jobs = 0, tiles = 0, turn = 0;
  const auto draw = [&](int item) { return draw_item(p, shared, wave, item, turn++); };
  for_each_job(p, shared.share, draw, [&](const Job& job) {
    load_job(p, shared, wave, kSparse ? thinned(p, job) : job, jobs, tiles);
  });
  publish_job(p, shared, wave, {}, jobs);
  if (kWidens) stop_widener(shared, wave, tiles);
}

}  // namespace kd::fmha
