// Comes first where sequences are packed, as one block. It gives the later launches offsets that they can
// trust, and in which every token has a sequence: two more follow the caller's, one of the spare queries and
// one of the spare keys. If an offset is wrong, all tokens are spare, and `unsound` is set.
#include "fmha/common/sequences.h"

namespace kd::fmha {

KD_SHARED_BYTES(sizeof(int) * kThreads / kWaveSize);

struct Params : Sequences {
  i32 *q_offsets, *k_offsets, *unsound;
};

KD_KERNEL(attention_backward_survey) {
  await_previous_launch();
  allow_next_launch();
  const auto query = [&](int batch) { return given_query_offset(p, batch); };
  const auto key = [&](int batch) { return p.cu_seqlens_k[batch * p.cu_seqlens_k_stride]; };
  bool wrong = query(0) || key(0);
  for (int batch = thread_id(); batch < p.batch; batch += kThreads) {
    wrong |= query(batch + 1) < query(batch) || query(batch + 1) > p.seqlen_q;
    const Sequence sequence = find_sequence(p, batch);
    wrong |= !is_sound(sequence) || outgrows_bias(p, sequence);
  }
  wrong = block_any(wrong);
  for (int batch = thread_id(); batch <= p.batch + 2; batch += kThreads) {
    p.q_offsets[batch] = batch > p.batch ? p.seqlen_q : wrong ? 0 : query(batch);
    p.k_offsets[batch] = batch > p.batch + 1 ? p.seqlen_k : wrong ? 0 : key(min(batch, p.batch));
  }
  if (thread_id() == 0) *p.unsound = wrong;
}

}  // namespace kd::fmha
