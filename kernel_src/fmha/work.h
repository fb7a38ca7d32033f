// What a block works on: a tile of query rows of one sequence, and the keys that they can see.
//
// With kGroupedRows the query heads of one KV head share a tile: its rows run over those heads first, then
// over the tokens. With kCanSplit several blocks may share the keys of a tile, and merge.cpp joins their
// parts. Lengths and offsets that come from device memory are clamped, so that wrong ones give wrong numbers
// but no stray access.
#pragma once

#include "arch/matrix.h"
#include "arch/streaming.h"

namespace kd::fmha {

using Unit = Matrix<Element, kMatrixSize>;
using Fragment = Unit::C;

// The axes of every array of strides.
enum Axis { kBatch, kHead, kToken, kColumn };

struct Work {
  int batch;
  int head;               // The KV head with kGroupedRows, else the query head.
  int first_row;          // Negative for a first tile that is not full: see `rows_ahead`.
  int q_start, seqlen_q;  // A start is the first token in a packed tensor, else 0.
  int k_start, seqlen_k;
  int split;
};

struct Row {
  int token, head;
};

// From `begin` up to, but not including, `end`.
struct Range {
  int begin, end;
};

KD_DEVICE int rows_per_token(const Params& p) { return kGroupedRows ? p.group.value : 1; }
KD_DEVICE int token_of(const Params& p, int row) { return kGroupedRows ? p.group.divide(row) : row; }
KD_DEVICE int kv_head(const Params& p, const Work& work) {
  return kGroupedRows ? work.head : p.group.divide(work.head);
}
KD_DEVICE int row_count(const Params& p, const Work& work) { return work.seqlen_q * rows_per_token(p); }

KD_DEVICE Row row_at(const Params& p, const Work& work, int row) {
  const int token = token_of(p, row);
  return {token, (work.head - token) * rows_per_token(p) + row};
}

KD_DEVICE bool is_real(const Work& work, const Row& row) { return u32(row.token) < u32(work.seqlen_q); }

// The offset of a row in Q, the output or the LSE.
KD_DEVICE i64 offset_of(const i64* strides, const Work& work, const Row& row) {
  return work.batch * strides[kBatch] + row.head * strides[kHead] +
         (work.q_start + row.token) * strides[kToken];
}

// The key on a query's diagonal.
KD_DEVICE int diagonal(const Params& p, const Work& work, int token) {
  return token + (p.top_left ? 0 : work.seqlen_k - work.seqlen_q);
}

// The keys within a query's window; with no mask the window is wider than any sequence. May be empty.
KD_DEVICE Range visible_keys(const Params& p, const Work& work, int token) {
  const int centre = diagonal(p, work, token);
  return {max(centre - p.window_left, 0), min(centre + p.window_right + 1, work.seqlen_k)};
}

// The keys that at least one of `rows` rows sees.
KD_DEVICE Range keys_of_rows(const Params& p, const Work& work, int first_row, int rows) {
  const int last_row = min(first_row + rows, row_count(p, work)) - 1;
  if (last_row < first_row) return {0, 0};
  return {visible_keys(p, work, token_of(p, first_row)).begin,
          max(visible_keys(p, work, token_of(p, last_row)).end, 0)};
}

// The keys that all of them see.
KD_DEVICE Range keys_of_all_rows(const Params& p, const Work& work, int first_row, int rows) {
  return {visible_keys(p, work, token_of(p, first_row + rows - 1)).begin,
          visible_keys(p, work, token_of(p, first_row)).end};
}

// With kPrefetchTiles, work is also looked up before the launch ahead has ended.
KD_DEVICE int read_index(const i32* address) { return kPrefetchTiles > 0 ? read_early(address) : *address; }

KD_DEVICE Range packed_range(const i32* starts, i64 stride, int sequence, int tokens) {
  const int begin = clamp(read_index(starts + sequence * stride), 0, tokens);
  return {begin, clamp(read_index(starts + (sequence + 1) * stride), begin, tokens)};
}

// Packed sequences number their tiles with no prefix sum: each may waste one number.
KD_DEVICE int first_tile(const Params& p, int sequence) {
  const int start = clamp(read_index(p.cu_seqlens_q + sequence * p.cu_seqlens_q_stride), 0, p.seqlen_q);
  return start * rows_per_token(p) / kBlockM + sequence;
}

// Under a causal mask the last tile sees the most keys, so the rows that a sequence lacks to fill its tiles
// had better be missing from the first. They move in steps that can spare a tile of keys.
KD_DEVICE int rows_ahead(int rows) {
  constexpr int kStep = 64;
  return kGroupedRows || kBlockM <= kBlockN ? 0 : (ceil_div(rows, kBlockM) * kBlockM - rows) / kStep * kStep;
}

// Finds a work item. False for a number that stands for no rows.
//
// Heads come in sections whose K and V fit the L2 cache together. Within a section the last tiles, which
// under a causal mask are the longest, go first.
KD_DEVICE bool find_work(const Params& p, int item, Work& work) {
  const int index = kCanSplit ? p.splits.divide(item) : item;
  const int section = p.section_items.divide(index);
  const int within = index - section * p.section_items.value;
  const Divisor heads = section < p.whole_sections ? p.section_heads : p.last_section_heads;
  const int step = heads.divide(within);
  const int head = section * p.section_heads.value + within - step * heads.value;
  int tile = p.tiles - 1 - step;

  work = {p.heads.divide(head), 0, 0,          0,
          p.seqlen_q,           0, p.seqlen_k, kCanSplit ? item - index * p.splits.value : 0};
  work.head = head - work.batch * p.heads.value;
  if (p.cu_seqlens_q) {
    for (int end = p.batch; end - work.batch > 1;) {
      const int middle = (work.batch + end) / 2;
      if (first_tile(p, middle) <= tile) {
        work.batch = middle;
      } else {
        end = middle;
      }
    }
    tile -= first_tile(p, work.batch);
    const Range queries = packed_range(p.cu_seqlens_q, p.cu_seqlens_q_stride, work.batch, p.seqlen_q);
    work.q_start = queries.begin;
    work.seqlen_q = queries.end - queries.begin;
  }
  if (p.cu_seqlens_k) {
    const Range keys = packed_range(p.cu_seqlens_k, p.cu_seqlens_k_stride, work.batch, p.seqlen_k);
    work.k_start = keys.begin;
    work.seqlen_k = keys.end - keys.begin;
  }
  if (p.seqlens_k)
    work.seqlen_k = clamp(read_index(p.seqlens_k + work.batch * p.seqlens_k_stride), 0, p.seqlen_k);
  if (tile < 0 || tile >= ceil_div(row_count(p, work), kBlockM)) return false;
  work.first_row = tile * kBlockM - rows_ahead(row_count(p, work));
  return true;
}

// Which of `count` tiles of keys are this split's.
KD_DEVICE Range share_of(const Params& p, const Work& work, int count) {
  if (!kCanSplit) return {0, count};
  const int share = p.splits.divide(count), longer = count - share * p.splits.value;
  const auto start = [&](int split) { return split * share + min(split, longer); };
  return {start(work.split), start(work.split + 1)};
}

// Element `index` of a tensor that is either float or Element.
KD_DEVICE float load_number(const void* numbers, bool is_float, i64 index) {
  return is_float ? static_cast<const float*>(numbers)[index]
                  : to_float(static_cast<const Element*>(numbers)[index]);
}

}  // namespace kd::fmha
