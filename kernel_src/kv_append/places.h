// Where in the cache a new token goes.
//
// The hot path never reads the offsets, lengths, positions and pages on the host. A token that depends on a
// wrong one has no place.
#pragma once

#include "rope/angles.h"

namespace kd::kv_append {

// A table that the call does not give is null.
struct Sequences : rope::Angles {
  const i32 *cu_seqlens_q, *seqlens_k;
  i64 cu_seqlens_q_stride, seqlens_k_stride;
  const i32* block_table;
  i64 block_table_strides[2];
  int sequences, room, pages;  // `room` is for the keys of one sequence.
  Divisor page_size, tokens;   // Of packed tensors, `tokens` counts all.
};

struct Place {
  enum Kind { kInside, kOutside, kSpare } kind;
  int page, row;  // A plain cache has one page for each sequence.
  i64 position;   // For RoPE.
};

// Token `index` of the `count` new ones of a sequence. `count` is 0 where the offsets around it are wrong.
struct Member {
  int sequence, index, count;
};

// A spare token, after the last sequence, is the only member of one more.
KD_DEVICE Member find_packed(const Sequences& p, int token) {
  const auto offset = [&](int i) { return p.cu_seqlens_q[clamp(i, 0, p.sequences) * p.cu_seqlens_q_stride]; };
  int sequence = 0;
  for (int end = p.sequences + 1; end - sequence > 1;) {
    const int middle = sequence + (end - sequence) / 2;
    const bool reached = offset(middle) <= token;
    sequence = reached ? middle : sequence, end = reached ? end : middle;
  }
  const u32 begin = offset(sequence), end = offset(sequence + 1);
  const bool sound = (sequence > 0 || begin == 0) && u32(offset(sequence - 1)) <= begin &&
                     begin <= u32(token) && end <= u32(p.tokens.value) && end <= u32(offset(sequence + 2));
  return {sequence, token - int(begin * sound), !sound ? 0 : max(int(end - begin), 1)};
}

KD_DEVICE Place place_of(const Sequences& p, int batch, int token) {
  const auto [sequence, index, count] =
      p.cu_seqlens_q ? find_packed(p, token) : Member{batch, token, p.tokens.value};
  if (count == 0) return {Place::kOutside};
  if (sequence == p.sequences) return {Place::kSpare};

  const i64 given = rope::position_of(p, batch, token);
  i64 key = p.positions ? given : index;
  if (p.seqlens_k) {
    const int length = p.seqlens_k[sequence * p.seqlens_k_stride];
    key = length >= count && length <= p.room ? length - count + index : -1;
  }
  if (u64(key) >= u64(p.room)) return {Place::kOutside};
  const int entry = p.page_size.divide(int(key));
  const int page = p.block_table
                       ? p.block_table[sequence * p.block_table_strides[0] + entry * p.block_table_strides[1]]
                       : sequence;
  if (u32(page) >= u32(p.pages)) return {Place::kOutside};
  return {Place::kInside, page, int(key) - entry * p.page_size.value, p.positions ? given : key};
}

}  // namespace kd::kv_append
