// Flash attention on Hopper. One block stays on each multiprocessor and takes job after job.
//
// A producer loads tiles with the copy engine, and consumer warpgroups of 64 rows each compute. A consumer
// starts the scores of one tile together with the output of the tile before it, and runs the softmax while
// the latter is under way. That overlap goes on from one job into the next. The consumers start their
// products in turn, so that one's softmax hides behind the others' products.
//
// Decoding has one consumer, with kGroupedRows and kCanSplit.
#include "fmha/epilogue.h"
#include "fmha/hopper_producer.h"
#include "fmha/queries.h"
#include "fmha/recompute.h"

namespace kd::fmha {

constexpr int kKeyTiles = kBlockN / 16, kQuerySteps = (kHeadQ + 15) / 16;
constexpr int kSumTiles = kStagedV ? ValueTile::kCount * 4 : kOutputTiles;

class Consumer {
 public:
  KD_DEVICE Consumer(const Params& p, Shared& shared, int wave)
      : p(p), shared(shared), group(wave / 4), wave_row(wave * 16) {}

  KD_DEVICE void run() {
    shared.doubts[wave_row / 16] = false;
    sync_wave();
    if (group == kConsumers - 1) pass_turn();
    if (!take_job()) return;
    start_scores();
    pass_turn();
    finish_scores<0>();
    softmax.update(p, scores);
    to_operands(scores, weights);

    while (true) {
      KD_UNROLL
      for (int i = 0; i < kSumTiles; ++i) output[i] = {};
      while (job.tiles > 0) {
        start_scores();
        start_output();
        pass_turn();
        finish_scores<1>();
        finish_output(tiles - 2);
        softmax.update_hopefully(p, scores, weights, output);
      }

      const Work ended = job.work;
      const Softmax ended_softmax = softmax;
      if (!take_job()) {
        start_output();
        finish_output(tiles - 1);
        return finish_job(ended, ended_softmax);
      }
      start_scores();
      start_output();
      pass_turn();
      finish_scores<1>();
      softmax.update(p, scores);
      finish_output(tiles - 2);
      to_operands(scores, weights);
      finish_job(ended, ended_softmax);
      sync_wave();  // Else the compiler takes the loop for divergent, and uses no scalar registers.
    }
  }

  // Whether the wave has stored a row that recompute.h must look at.
  KD_DEVICE bool has_doubts() const {
    sync_wave();
    return uniform(shared.doubts[wave_row / 16]);
  }

 private:
  KD_DEVICE void await_turn() const {
    if (kConsumers > 1) wait_at(1 + group, 2 * kWarpgroupSize);
  }
  KD_DEVICE void pass_turn() const {
    if (kConsumers > 1) signal(1 + (group + 1 < kConsumers ? group + 1 : 0), 2 * kWarpgroupSize);
  }

  KD_DEVICE bool take_job() {
    shared.query_ring.await_filled(++jobs);
    job = shared.jobs[jobs % kQueryStages];
    job.tiles = uniform(job.tiles);
    if (job.tiles == 0) return false;
    softmax.start(p, job.work, job.work.first_row + wave_row);
    unmasked = keys_of_all_rows(p, job.work, job.work.first_row + wave_row, 16);
    if constexpr (kGroupedRows) {
      load_query_operands(queries_of(p, job.work), wave_row, queries);
    } else if constexpr (kQueriesInRegisters) {
      const int row = wave_row + lane_id() % 16;
      KD_UNROLL
      for (int step = 0; step < kQuerySteps; ++step) {
        const int chunk = (step % 4 * 2 + lane_id() / 16) ^ row % 8;  // The copy engine's swizzle.
        queries[step] = load_matrices<false>(shared.queries[jobs % kQueryStages].bytes[step / 4] + row * 128 +
                                             chunk * 16);
      }
      finish_shared_accesses();
    }
    sync_wave();
    if (kQueriesInRegisters) shared.query_ring.release(jobs);
    return true;
  }

  template <bool kAccumulate>
  KD_DEVICE void multiply_keys(int step) {
    const u64 keys = shared.keys[tiles % kStages].across(step);
    if constexpr (kQueriesInRegisters) {
      WarpgroupMatrix<kKeyTiles>::multiply<Element, false, kAccumulate>(scores, queries[step], keys);
    } else {
      const u64 own = shared.queries[jobs % kQueryStages].across(step, group * 64);
      WarpgroupMatrix<kKeyTiles>::multiply<Element, false, kAccumulate>(scores, own, keys);
    }
  }

  KD_DEVICE void start_scores() {
    shared.key_ring.await_filled(tiles);
    await_turn();
    pin(scores);
    begin_products();
    multiply_keys<false>(0);
    KD_UNROLL
    for (int step = 1; step < kQuerySteps; ++step) multiply_keys<true>(step);
    commit_products();
  }

  template <int kPending>
  KD_DEVICE void finish_scores() {
    wait_products<kPending>(scores);
    shared.key_ring.release(tiles++);
    if (--job.tiles == 0 && !kQueriesInRegisters) shared.query_ring.release(jobs);
    make_scores(p, job.work, job.work.first_row + wave_row, job.first_key, unmasked, scores);
    job.first_key -= key_step(p);
  }

  // For the last tile whose scores are finished.
  KD_DEVICE void start_output() {
    const ValueTile& values = shared.values[(tiles - 1) % kStages];
    shared.value_ring.await_filled(tiles - 1);
    pin(output);
    pin(weights);
    begin_products();
    KD_UNROLL
    for (int step = 0; step < kKeyTiles; ++step) {
      WarpgroupMatrix<kSumTiles>::multiply<Element, !kColumnMajorV, true>(
          output, weights[step], kColumnMajorV ? values.across(step) : values.down(step));
    }
    commit_products();
  }

  KD_DEVICE void finish_output(u32 tile) {
    wait_products<0>(output);
    shared.value_ring.release(tile);
  }

  KD_DEVICE void finish_job(const Work& work, const Softmax& totals) {
    if (!looks_right(totals, output)) shared.doubts[wave_row / 16] = true;
    store_output<kStagedV>(p, work, work.first_row + wave_row, totals, output);
  }

  const Params& p;
  Shared& shared;
  const int group, wave_row;
  u32 jobs = ~0u;  // The number of the current one.
  u32 tiles = 0;   // Those whose scores are finished, over all jobs.
  Job job;         // What is left of it.
  Range unmasked;
  Softmax softmax;
  Unit::A queries[kDimQ / 16], weights[kKeyTiles];
  Fragment scores[kKeyTiles];
  Fragment output[kSumTiles];
};

KD_DEVICE void recompute_own_rows(const Params& p, int wave_row) {
  for (int item = block_x(); item < p.items; item = p.tickets ? p.next_items[item] : item + grid_x()) {
    Work work;
    if (!find_work(p, item, work)) continue;
    const Job job = job_of(p, work);
    recompute(p, work, work.first_row + wave_row, 16, {job.first_key, key_step(p), job.tiles});
  }
}

// A template, like all that touches the staging buffers, because most kernels have none.
template <class Buffers = Shared>
KD_DEVICE void attend(const Params& p) {
  Buffers& shared = *reinterpret_cast<Buffers*>(shared_memory());
  const int wave = uniform(wave_id());
  if (wave == 0 && elect_lane()) {
    prefetch_map(p.k_map);
    if (!kGroupedRows) prefetch_map(p.q_map);
    prefetch_map(p.v_map);
    shared.query_ring.init();
    shared.key_ring.init();
    shared.value_ring.init();
    if constexpr (kStagedV) shared.staging.ring.init();
    publish_barriers();
  }
  sync_block();
  if (kPrefetchTiles > 0 && wave == 1 && (kPaged || elect_lane())) prefetch_first_tiles(p);
  await_previous_launch();
  allow_next_launch();

  if (wave < 4) {
    shrink_registers<kProducerRegisters>();
    if constexpr (kPaged) {
      produce(p, shared, wave);
    } else if (wave == 0) {
      if (elect_lane()) produce(p, shared, 0);
    } else if constexpr (kStagedV) {
      move_values(p, shared, shared.staging, wave - 1);
    }
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer consumer(p, shared, wave - 4);
    consumer.run();
    // At a head size of 256, keeping `wave` spills with a bias, and finding it anew spills with pages.
    if (consumer.has_doubts()) recompute_own_rows(p, ((kPaged ? wave : uniform(wave_id())) - 4) * 16);
  }
}

}  // namespace kd::fmha

KD_KERNEL(attention_hopper) { kd::fmha::attend(p); }
