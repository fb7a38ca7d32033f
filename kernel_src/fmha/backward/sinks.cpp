// The gradient of one head's sink. As a key with no value, it adds -P delta for each row.
#include "fmha/backward/rows.h"

namespace kd::fmha {

KD_TYPE(Sink, float);
KD_SHARED_BYTES(sizeof(float) * kThreads);

struct Params : Sequences, Rows {
  const Sink* sinks;
  i64 sinks_stride;
  Sink* dsinks;
  i64 dsinks_stride;
};

KD_KERNEL(attention_backward_sinks) {
  await_previous_launch();
  allow_next_launch();
  const float sink = to_float(p.sinks[block_x() * p.sinks_stride]);
  float sum = 0.f;
  for (int i = thread_id(); i < p.row_tiles * kBlockM; i += kThreads) {
    const Statistics& rows = *statistics_of(p, block_x() * p.row_tiles + i / kBlockM);
    const float lse = rows.lse[i % kBlockM];
    const float exponent = kNaturalUnits ? (sink - lse) * kLog2e : fma(sink, kLog2e, -lse);
    sum -= fast_exp2(min(exponent, 0.f)) * rows.delta[i % kBlockM];
  }
  for (int batch = thread_id(); batch < p.batch; batch += kThreads)
    sum *= soundness(p, find_sequence(p, batch));

  float* sums = reinterpret_cast<float*>(shared_memory());
  sums[thread_id()] = sum;
  sync_block();
  if (thread_id()) return;
  for (int i = 1; i < kThreads; ++i) sum += sums[i];
  p.dsinks[block_x() * p.dsinks_stride] = from_float<Sink>(sum);
}

}  // namespace kd::fmha
