// Where a sequence's queries and keys are, and which keys a query sees.
//
// The hot path never reads the offsets, lengths and pages on the host. Whatever they hold, they cause no
// stray access here, and the rows that depend on a wrong one end as NaN: by `is_sound`, or else by guard.h.
#pragma once

#include "arch/arch.h"
#include "arch/hints.h"
#include "arch/streaming.h"

namespace kd::fmha {

KD_CONSTANT(kReadsEarly, false);  // Whether the tables are read before `await_previous_launch`.

// A table that the call does not give is null.
struct Sequences {
  const i32 *cu_seqlens_q, *cu_seqlens_k, *seqlens_k;
  i64 cu_seqlens_q_stride, cu_seqlens_k_stride, seqlens_k_stride;
  const i32* block_table;
  i64 block_table_strides[2];
  int batch, seqlen_q, seqlen_k;  // Of packed tensors, the lengths count all tokens.
  Divisor page_size;
  int last_page, window_left, window_right;
  int top_left, square_only;  // The mask is "top_left", or "causal".
  int last_bias_row, last_bias_key;
};

struct Sequence {
  int batch;
  int q_start, seqlen_q;  // A start is the first token in a packed tensor, else 0.
  int k_start, seqlen_k;
};

// From `begin` up to, but not including, `end`.
struct Range {
  int begin, end;
};
KD_DEVICE bool contains(Range range, int i) { return u32(i - range.begin) < u32(range.end - range.begin); }

// As `seqlen_k`, for a length that is wrong. Such a sequence shows no key.
constexpr int kUnsound = -1;

KD_DEVICE bool is_sound(const Sequence& sequence) { return sequence.seqlen_k != kUnsound; }

template <bool kEarly = kReadsEarly>
KD_DEVICE int read_index(const i32* address) {
  return kEarly ? read_early(address) : *address;
}

template <bool kEarly = kReadsEarly>
KD_DEVICE int given_query_offset(const Sequences& p, int batch) {
  return read_index<kEarly>(p.cu_seqlens_q + batch * p.cu_seqlens_q_stride);
}

// An offset outside Q counts as the next one inside it, so that it misleads no search for another sequence.
template <bool kEarly = kReadsEarly>
KD_DEVICE int query_offset(const Sequences& p, int batch, int given) {
  KD_NO_UNROLL
  while (u32(given) > u32(p.seqlen_q))
    given = ++batch > p.batch ? p.seqlen_q : given_query_offset<kEarly>(p, batch);
  return given;
}
template <bool kEarly = kReadsEarly>
KD_DEVICE int query_offset(const Sequences& p, int batch) {
  return query_offset<kEarly>(p, batch, given_query_offset<kEarly>(p, batch));
}

template <bool kEarly = kReadsEarly>
KD_DEVICE Sequence find_sequence(const Sequences& p, int batch) {
  Sequence sequence = {batch, 0, p.seqlen_q, 0, p.seqlen_k};
  if (p.cu_seqlens_q) {
    const int begin = given_query_offset<kEarly>(p, batch), end = given_query_offset<kEarly>(p, batch + 1);
    sequence.q_start = query_offset<kEarly>(p, batch, begin);
    sequence.seqlen_q = max(query_offset<kEarly>(p, batch + 1, end) - sequence.q_start, 0);
  }
  if (p.cu_seqlens_k) {
    const int begin = read_index<kEarly>(p.cu_seqlens_k + batch * p.cu_seqlens_k_stride);
    const int end = read_index<kEarly>(p.cu_seqlens_k + (batch + 1) * p.cu_seqlens_k_stride);
    const bool inside = u32(begin) <= u32(end) && u32(end) <= u32(p.seqlen_k);
    sequence.k_start = inside ? begin : 0;
    sequence.seqlen_k = inside ? end - begin : kUnsound;
  }
  if (p.seqlens_k) {
    const int length = read_index<kEarly>(p.seqlens_k + batch * p.seqlens_k_stride);
    sequence.seqlen_k = u32(length) <= u32(p.seqlen_k) ? length : kUnsound;
  }
  // What "causal" means where the lengths differ is not ours to guess.
  if (p.square_only && sequence.seqlen_q != sequence.seqlen_k) sequence.seqlen_k = kUnsound;
  return sequence;
}

// An axis of one element serves any length.
KD_DEVICE bool outgrows_bias(const Sequences& p, const Sequence& sequence) {
  return (p.last_bias_row > 0 && sequence.seqlen_q > p.last_bias_row + 1) ||
         (p.last_bias_key > 0 && sequence.seqlen_k > p.last_bias_key + 1);
}

// Whether a check fails in any thread. It takes an int of shared memory for each wave.
KD_DEVICE bool block_any(bool condition) {
  int* votes = reinterpret_cast<int*>(shared_memory());
  const bool own = wave_any(condition);
  if (lane_id() == 0) votes[wave_id()] = own;
  sync_block();
  const bool any = wave_any(votes[lane_id() % (kThreads / kWaveSize)]);
  sync_block();
  return any;
}

// The key on a query's diagonal.
KD_DEVICE int diagonal(const Sequences& p, const Sequence& sequence, int token) {
  return token + (p.top_left ? 0 : sequence.seqlen_k - sequence.seqlen_q);
}

// The keys within a query's window; with no mask the window is wider than any sequence. May be empty.
KD_DEVICE Range visible_keys(const Sequences& p, const Sequence& sequence, int token) {
  const int centre = diagonal(p, sequence, token);
  return {max(centre - p.window_left, 0), min(centre + p.window_right + 1, sequence.seqlen_k)};
}

// No query sees a key before this one. Servers free the pages there, so those are never read.
KD_DEVICE int first_live_key(const Sequences& p, const Sequence& sequence) {
  return visible_keys(p, sequence, 0).begin;
}

// The entry of the block table for the sequence's page number `index`.
KD_DEVICE const i32* page_entry(const Sequences& p, const Sequence& sequence, int index) {
  return in_global(p.block_table) + sequence.batch * p.block_table_strides[0] +
         index * p.block_table_strides[1];
}

// The page that it names, or one nearby if there is no such page.
template <bool kEarly>
KD_DEVICE int page_at(const Sequences& p, const Sequence& sequence, int index) {
  const i32* entry = page_entry(p, sequence, index);
  return clamp(kEarly ? read_early(entry) : *entry, 0, p.last_page);
}

}  // namespace kd::fmha
