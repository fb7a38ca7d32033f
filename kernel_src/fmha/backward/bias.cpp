// The gradient of the bias. A block owns a tile of it, and adds up dS over every axis along which the bias is
// broadcast. So it needs no atomics and no scratch memory, and the order of its sums is fixed.
#include "fmha/backward/gradients.h"

namespace kd::fmha {

KD_TYPE(BiasGradient, float);

struct Params : BackwardProblem {
  BiasGradient* dbias;
  i64 dbias_strides[4];
  int dbias_shape[4];
  int sequences, query_heads;  // Those of the caller.
};

struct Shared {
  KeyTiles keys;
  QueryTiles queries;
};
using Sums = float[kBlockM][kBlockN];
KD_SHARED_BYTES(max(sizeof(Shared), sizeof(Sums)));

// What adds to the place `own` of an axis, in units of `step`: that one, or all `count` if it is broadcast.
KD_DEVICE Range sources(const Params& p, Axis axis, int own, int step, int count) {
  return p.dbias_shape[axis] == 1 ? Range{0, count} : Range{own, min(own + step, count)};
}

KD_DEVICE void add_tile(const Params& p, const Work& work, int first_key, Scores& total) {
  const Range seen = keys_of_rows(p, work, work.first_row, kBlockM);
  if (first_key >= seen.end || first_key + kBlockN <= seen.begin) return;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  QueryCopy copy;
  load_async(shared.keys, p, work, first_key);
  copy.start(shared.queries, p, work), copy.finish(shared.queries);
  commit_copies(), wait_copies<0>(), sync_block();
  Scores probabilities(total.wave), gradients(total.wave);
  find_gradients<true>(p, work, first_key, shared.queries, shared.keys, probabilities, gradients);
  for_each_place([](int, int, float& sum, float term) { sum += term; }, total.own, gradients.own);
  sync_block();
}

KD_KERNEL(attention_backward_bias) {
  await_previous_launch();
  allow_next_launch();
  constexpr int kSteps[4] = {1, 1, kBlockM, kBlockN};
  int corner[4];
  KD_UNROLL
  for (int axis = kColumn, rest = block_x(); axis >= kBatch; --axis) {
    const int count = ceil_div(p.dbias_shape[axis], kSteps[axis]);
    corner[axis] = rest % count * kSteps[axis], rest /= count;
  }

  Scores total(uniform(wave_id()));
  float factor = 1.f;
  const Range batches = sources(p, kBatch, corner[kBatch], 1, p.sequences);
  const Range heads = sources(p, kHead, corner[kHead], 1, p.query_heads);
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    const Sequence sequence = find_sequence(reloaded(p), batch);
    const Range rows = sources(p, kToken, corner[kToken], kBlockM, sequence.seqlen_q);
    const Range keys = sources(p, kColumn, corner[kColumn], kBlockN, sequence.seqlen_k);
    factor *= soundness(p, sequence);
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int row = rows.begin; row < rows.end; row += kBlockM) {
        for (int key = keys.begin; key < keys.end; key += kBlockN)
          add_tile(reloaded(p), {sequence, head, row, 0}, key, total);
      }
    }
  }

  Sums& sums = *reinterpret_cast<Sums*>(shared_memory());
  if (total.has_patch())
    total.own.map(
        [&](float sum, int r, int c) { return sums[total.first_row() + r][total.first_column() + c] = sum; });
  sync_block();
  if (p.dbias_shape[kToken] == 1) {
    for (int c = thread_id(); c < kBlockN; c += kThreads)
      for (int r = 1; r < kBlockM; ++r) sums[0][c] += sums[r][c];
  }
  sync_block();
  for (int i = thread_id(); i < kBlockM * kBlockN; i += kThreads) {
    const int r = i / kBlockN, row = corner[kToken] + r, key = corner[kColumn] + i % kBlockN;
    if (row >= p.dbias_shape[kToken] || key >= p.dbias_shape[kColumn]) continue;
    float sum = sums[r][i % kBlockN];
    for (int c = 1; c < kBlockN && p.dbias_shape[kColumn] == 1; ++c) sum += sums[r][c];
    const i64 at = offset_of(p.dbias_strides, corner[kBatch], corner[kHead], row);
    p.dbias[at + key * p.dbias_strides[kColumn]] = from_float<BiasGradient>(sum * factor);
  }
}

}  // namespace kd::fmha
