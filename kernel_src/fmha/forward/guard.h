// Follows attention on packed sequences or a paged cache. It writes NaN over each sequence that has a wrong
// offset or page, and clears the spare tokens after the last sequence.
//
// One block of attention sees too little to judge a whole sequence. The tables are read while attention still
// runs: by the time that it lets this launch start, it has waited for whatever wrote them.
#pragma once

#include "fmha/common/outputs.h"
#include "fmha/common/sequences.h"

namespace kd::fmha {

struct Guarded : Sequences, Outputs {
  Divisor heads;
  int guards;  // The blocks that do it.
};

// Sets every head of these tokens. The work is shared by `blocks` blocks, of which this is number `block`.
KD_DEVICE void fill(const Guarded& p, int batch, Range tokens, float value, float lse, int block,
                    int blocks) {
  constexpr int kRun = kWideStores ? 8 : 1, kRuns = kHeadV / kRun;
  Vec<Element, kRun> run;
  KD_UNROLL
  for (int i = 0; i < kRun; ++i) run[i] = from_float<Element>(value);
  const i64 count = i64(tokens.end - tokens.begin) * p.heads.value * kRuns;
  for (i64 i = i64(block) * kThreads + thread_id(); i < count; i += blocks * kThreads) {
    const int row = int(i / kRuns), column = int(i % kRuns) * kRun, before = p.heads.divide(row);
    const int head = row - before * p.heads.value, token = tokens.begin + before;
    store(p.out + offset_of(p.out_strides, batch, head, token) + column * p.out_strides[kColumn], run);
    if (p.lse && column == 0) p.lse[offset_of(p.lse_strides, batch, head, token)] = lse;
  }
}

// Among this thread's share of those inside their tensor. Then sequences overlap, and nothing tells whose
// tokens are whose.
KD_DEVICE bool offsets_fall(const Guarded& p, const i32* offsets, i64 stride, u32 tokens) {
  if (!offsets) return false;
  bool falls = false;
  for (int batch = thread_id(); batch < p.batch; batch += kThreads) {
    const u32 own = read_index(offsets + batch * stride);
    if (own > tokens) continue;
    u32 next = ~0u;
    for (int later = batch + 1; later <= p.batch && next > tokens; ++later)
      next = read_index(offsets + later * stride);
    falls |= next < own;
  }
  return falls;
}

KD_DEVICE bool has_wrong_offset(const Guarded& p, const Sequence& sequence) {
  const auto query = [&](int batch) { return given_query_offset(p, batch); };
  const bool starts_late =
      sequence.batch == 0 && (query(0) || (p.cu_seqlens_k && read_index(p.cu_seqlens_k)));
  return starts_late || query(sequence.batch) != sequence.q_start ||
         query(sequence.batch + 1) != sequence.q_start + sequence.seqlen_q;
}

// Among this thread's share of the pages that some query sees.
KD_DEVICE bool has_wrong_page(const Guarded& p, const Sequence& sequence) {
  const int begin = first_live_key(p, sequence), end = visible_keys(p, sequence, sequence.seqlen_q - 1).end;
  if (sequence.seqlen_q == 0 || end <= begin) return false;
  bool wrong = false;
  constexpr int kAtOnce = 8;
  const int last = p.page_size.divide(end - 1);
  KD_NO_UNROLL
  for (int first = p.page_size.divide(begin) + thread_id(); first <= last; first += kAtOnce * kThreads) {
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      wrong |= u32(read_index(page_entry(p, sequence, min(first + i * kThreads, last)))) > u32(p.last_page);
  }
  return wrong;
}

// These three are for the whole block, as `block_any` is.
KD_DEVICE bool sequences_overlap(const Guarded& p) {
  return p.cu_seqlens_q && block_any(offsets_fall(p, p.cu_seqlens_q, p.cu_seqlens_q_stride, p.seqlen_q) ||
                                     offsets_fall(p, p.cu_seqlens_k, p.cu_seqlens_k_stride, p.seqlen_k));
}

KD_DEVICE bool is_spoilt(const Guarded& p, const Sequence& sequence) {
  const bool misplaced = p.cu_seqlens_q && (has_wrong_offset(p, sequence) || outgrows_bias(p, sequence));
  return block_any(misplaced || (p.block_table && has_wrong_page(p, sequence)));
}

// It awaits attention even with nothing to write: what follows takes this launch's end for attention's.
KD_DEVICE void guard(const Guarded& p) {
  const float nan = not_a_number();
  if (sequences_overlap(p)) {
    await_previous_launch();
    return fill(p, 0, {0, p.seqlen_q}, nan, nan, block_x(), p.guards);
  }
  for (int batch = block_x(); batch < p.batch; batch += p.guards) {
    const Sequence sequence = find_sequence(p, batch);
    if (!is_spoilt(p, sequence)) continue;
    await_previous_launch();
    fill(p, batch, {batch ? sequence.q_start : 0, sequence.q_start + sequence.seqlen_q}, nan, nan, 0, 1);
  }
  const int used = p.cu_seqlens_q ? query_offset(p, p.batch) : p.seqlen_q;
  await_previous_launch();
  fill(p, 0, {used, p.seqlen_q}, 0.f, -infinity(), block_x(), p.guards);
}

}  // namespace kd::fmha
