// Attention's backward pass on a wave's matrix unit: the same text for mma, MFMA and WMMA.
//
// A block keeps a tile of K and V, and their gradients. For each tile of queries it finds P and dS, and then
//
//   dV += P^T dO     dK += dS^T Q     dQ += dS K
//
// All the tiles of keys add to a tile of dQ, so that goes to float32 totals, which finish.cpp rounds.
#include "fmha/backward/gradients.h"

namespace kd::fmha {

KD_CONSTANT(kStages, 2);  // The buffers for each of Q and dO.
// Barriers keep a block's waves in step, and the matrix unit idles while all of them load or add to dQ. From
// 1, half of the waves start their loads later; at 2, the other half also take dQ first.
KD_CONSTANT(kStagger, 0);

using Params = BackwardProblem;

struct Shared {
  KeyTiles keys;
  QueryTiles queries[kStages];
  SharedTile<Element, kBlockM, kBlockN> probabilities, gradients;
};
KD_SHARED_BYTES(sizeof(Shared));

KD_KERNEL(attention_backward) {
  await_previous_launch();
  allow_next_launch();
  KeyWork keys;
  if (!find_keys(p, kSparse ? item_in_turn(p, block_x()) : block_x(), keys)) return;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int wave = uniform(wave_id());
  const bool behind = wave >= kThreads / kWaveSize / 2;
  const bool loads_late = kStagger >= 1 && behind, dq_first = kStagger == 2 && !behind;
  PatchedSums<kBlockN, kDimQ> dk(wave);
  PatchedSums<kBlockN, kDimV> dv(wave);

  QueryCopy copy;
  const auto start_loading = [&](const Walk& step, int stage) {
    if (!step.done()) copy.start(shared.queries[stage], reloaded(p), step.work);
    commit_copies();
  };
  const auto await_loading = [&](int stage) {
    copy.finish(shared.queries[stage]);
    wait_copies<0>(), sync_block();
  };
  Walk step(p, keys);
  if (!step.done()) load_async(shared.keys, p, step.work, keys.first_key);
  start_loading(step, 0);
  await_loading(0);

  for (int stage = 0; !step.done(); stage = (stage + 1) % kStages, step = step.next(p)) {
    const QueryTiles& queries = shared.queries[stage];
    if (kStages == 2 && !loads_late) start_loading(step.next(p), 1 - stage);

    Scores probabilities(wave), gradients(wave);
    find_gradients(reloaded(p), step.work, keys.first_key, queries, shared.keys, probabilities, gradients);
    store(shared.probabilities, probabilities);
    store(shared.gradients, gradients);
    if (kStages == 2 && loads_late) start_loading(step.next(p), 1 - stage);
    const int tile = row_tile(p, keys, step.work.head, step.work.first_row);
    if (kDeterministic && thread_id() == kThreads - 1) await_own_turn(p, keys, step.work, tile);
    sync_block();

    const auto add_dq = [&] {
      PatchedSums<kBlockM, kDimQ> dq(wave);
      add_product(dq, shared.gradients, shared.keys.k);
      if (dq.has_patch()) dq_totals_of(p, tile).add(dq.own, dq.first_row(), dq.first_column());
    };
    if (dq_first) add_dq();
    add_product(dv, transposed(shared.probabilities), queries.dout);
    add_product(dk, transposed(shared.gradients), queries.q);
    if (kStages == 1) sync_block(), start_loading(step.next(p), 0);
    if (!dq_first) add_dq();
    await_loading((stage + 1) % kStages);
    if (kDeterministic && thread_id() == 0) end_turn(p.turns + tile, turn_of(keys));
  }

  const Params& end = reloaded(p);
  const float scale = with_scale(end, end.host_scale);
  if (dk.has_patch())
    store_keys<kHeadQ, kWideDk>(end, keys, end.dk, end.dk_strides, dk.own, dk.first_row(), dk.first_column(),
                                scale);
  if (dv.has_patch())
    store_keys<kHeadV, kWideDv>(end, keys, end.dv, end.dv_strides, dv.own, dv.first_row(), dv.first_column(),
                                dropout_factor(end));
}

}  // namespace kd::fmha
