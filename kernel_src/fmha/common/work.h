// What a block works on: a tile of query rows of one sequence, and the keys that they can see.
//
// With kGroupedRows the query heads of one KV head share a tile: its rows run over those heads first, then
// over the tokens. With kCanSplit several blocks may share a tile's keys, and merge.cpp joins their parts.
#pragma once

#include "fmha/common/places.h"
#include "fmha/common/problem.h"
#include "fmha/common/tile_map.h"

namespace kd::fmha {

constexpr int kAllTiles = 1 << 30;

struct Work : Sequence {
  int head;       // The KV head with kGroupedRows, else the query head.
  int first_row;  // Negative for a first tile that is not full: see `rows_ahead`.
  // With kCanSplit: which of the tile's parts this is, and where they all are. See `Problem::parts`.
  int split, splits = 1, first_part = 0;
  Range own_tiles = {0, kAllTiles};  // See `share_of`.
  Masking masking = kMayFault;       // Of the tile of keys at hand.
};

struct Row {
  int token, head;
};

KD_DEVICE int rows_per_token(const Problem& p) { return kGroupedRows ? p.group.value : 1; }
KD_DEVICE int token_of(const Problem& p, int row) { return kGroupedRows ? p.group.divide(row) : row; }
KD_DEVICE int kv_head(const Problem& p, const Work& work) {
  return kGroupedRows ? work.head : p.group.divide(work.head);
}
KD_DEVICE int row_count(const Problem& p, const Work& work) { return work.seqlen_q * rows_per_token(p); }

KD_DEVICE Row row_at(const Problem& p, const Work& work, int row) {
  const int token = token_of(p, row);
  return {token, (work.head - token) * rows_per_token(p) + row};
}

KD_DEVICE bool is_real(const Work& work, const Row& row) { return u32(row.token) < u32(work.seqlen_q); }

// The offset of a row in Q, the output or the LSE.
KD_DEVICE i64 offset_of(const i64* strides, const Work& work, const Row& row) {
  return offset_of(strides, work.batch, row.head, work.q_start + row.token);
}

// The keys that at least one of `rows` rows sees.
KD_DEVICE Range keys_of_rows(const Problem& p, const Work& work, int first_row, int rows) {
  const int last_row = min(first_row + rows, row_count(p, work)) - 1;
  if (last_row < first_row) return {0, 0};
  return {visible_keys(p, work, token_of(p, first_row)).begin,
          max(visible_keys(p, work, token_of(p, last_row)).end, 0)};
}

// The keys that all of them see.
KD_DEVICE Range keys_of_all_rows(const Problem& p, const Work& work, int first_row, int rows) {
  return {visible_keys(p, work, token_of(p, first_row + rows - 1)).begin,
          visible_keys(p, work, token_of(p, first_row)).end};
}

// Packed sequences number their tiles with no prefix sum: each may waste one number.
KD_DEVICE int first_tile(const Problem& p, int batch, int q_start) {
  return q_start * rows_per_token(p) / kBlockM + batch;
}

// Under a causal mask the last tile sees the most keys, so the rows that a sequence lacks to fill its tiles
// had better be missing from the first. They move in steps that can spare a tile of keys.
KD_DEVICE int rows_ahead(int rows) {
  constexpr int kStep = 64;
  return kGroupedRows || kBlockM <= kBlockN ? 0 : (ceil_div(rows, kBlockM) * kBlockM - rows) / kStep * kStep;
}

KD_DEVICE bool take_tile(const Problem& p, int tile, Work& work) {
  if (tile < 0 || tile >= ceil_div(row_count(p, work), kBlockM)) return false;
  work.first_row = tile * kBlockM - rows_ahead(row_count(p, work));
  return true;
}

// Finds a work item. False for a number that stands for no rows. The last tiles, which under a causal mask
// are the longest, go first.
KD_DEVICE bool find_work(const Problem& p, int item, Work& work) {
  const int index = kCanSplit ? p.splits.divide(item) : item;
  const auto [head, step] = place_of(p, index);
  int tile = p.tiles - 1 - step;

  int batch = p.heads.divide(head);
  work.head = head - batch * p.heads.value;
  work.split = kCanSplit ? item - index * p.splits.value : 0;
  for (int end = p.cu_seqlens_q ? p.batch : 0; end - batch > 1;) {  // Bisects the packed sequences.
    const int middle = (batch + end) / 2;
    const bool reached = first_tile(p, middle, query_offset(p, middle)) <= tile;
    batch = reached ? middle : batch, end = reached ? end : middle;
  }
  static_cast<Sequence&>(work) = find_sequence(p, batch);
  if (p.cu_seqlens_q) tile -= first_tile(p, batch, work.q_start);
  if (!take_tile(p, tile, work)) return false;
  if constexpr (kCanSplit) {
    work.splits = p.splits.value;
    work.first_part =
        int(offset_of(p.part_strides, batch, work.head, work.q_start)) + work.first_row * work.splits;
  }
  return true;
}

}  // namespace kd::fmha
