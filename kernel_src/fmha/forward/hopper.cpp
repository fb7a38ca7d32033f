// Flash attention on Hopper. One block stays on each multiprocessor and takes job after job.
//
// A producer loads tiles with TMA, and consumer warpgroups of 64 rows each compute. A consumer starts the
// scores of one tile together with the output of the tile before it, and runs the softmax while the latter is
// under way. That overlap goes on from one job into the next. The consumers start their products in turn, so
// that one's softmax hides behind the others' products.
//
// Decoding has one consumer, with kGroupedRows and kCanSplit. From an fp8 cache it has hopper_fp8_decoder.h.
#include "fmha/forward/hopper_fp8_decoder.h"
#include "fmha/forward/hopper_producer.h"
#include "fmha/forward/recompute.h"

namespace kd::fmha {

// The consumers share what the other warpgroups leave of the registers that the block starts with.
constexpr int kProducerRegisters = kCanSplit && kPaged ? 56 : kConsumers == 3 ? 32 : 24;
constexpr int kWidenerRegisters = 56;
constexpr int kStartRegisters = 65536 / kMinBlocks / kThreads / 8 * 8;
constexpr int kConsumerRegisters =
    min((kStartRegisters * kThreads / kWarpgroupSize - kProducerRegisters - kWidens * kWidenerRegisters) /
            kConsumers,
        256) /
    8 * 8;

using Scores = Accumulator<16, kBlockN>;

// A template, so that the ways to the queries that a kernel does not take need not compile.
template <class Queries = QueryTile>
class Consumer {
 public:
  KD_DEVICE Consumer(const Params& p, Shared& shared, int wave)
      : p(p), shared(shared), group(wave / 4), wave_row(wave * 16) {}

  KD_DEVICE void run() {
    shared.needs_recompute[wave_row / 16] = false;
    sync_wave();
    if (group == kConsumers - 1) pass_turn();
    if (!take_job()) return;
    start_scores();
    pass_turn();
    finish_scores<0>();
    softmax.update(p.to_exponent, scores);
    drop_from(scores);
    probabilities = convert<Element>(scores);

    while (true) {
      output = {};
      while (job.tiles > 0) {
        start_scores();
        start_output();
        pass_turn();
        finish_scores<1>();
        finish_output(tiles - 2);
        softmax.update_speculatively(p.to_exponent, scores, probabilities, output,
                                     [&](Scores& powers) { drop_from(powers); });
      }

      const Work ended = job.work;
      const Softmax<Scores> ended_softmax = softmax;
      if (!take_job()) {
        start_output();
        finish_output(tiles - 1);
        return finish_job(ended, ended_softmax);
      }
      start_scores();
      start_output();
      pass_turn();
      finish_scores<1>();
      softmax.update(p.to_exponent, scores);
      drop_from(scores);
      finish_output(tiles - 2);
      probabilities = convert<Element>(scores);
      finish_job(ended, ended_softmax);
      sync_wave();  // Else the compiler takes the loop for divergent, and uses no scalar registers.
    }
  }

  // Whether the wave has stored a row that recompute.h must look at.
  KD_DEVICE bool needs_recompute() const {
    sync_wave();
    return uniform(shared.needs_recompute[wave_row / 16]);
  }

 private:
  KD_DEVICE void await_turn() const {
    if (kConsumers > 1) wait_at(1 + group, 2 * kWarpgroupSize);
  }
  KD_DEVICE void pass_turn() const {
    if (kConsumers > 1) signal(1 + (group + 1 < kConsumers ? group + 1 : 0), 2 * kWarpgroupSize);
  }

  KD_DEVICE bool take_job() {
    shared.query_ring.await_full(++jobs);
    job = shared.jobs[jobs % kQueryStages];
    job.tiles = uniform(job.tiles);
    if (job.tiles == 0) return false;
    if (kCanSplit)
      job.work.splits = kHasShares ? uniform(job.work.splits) : p.splits.value;  // It decides branches.
    start_softmax(p, job.work, job.work.first_row + wave_row, softmax);
    unmasked = keys_of_all_rows(p, job.work, job.work.first_row + wave_row, 16);
    if constexpr (kGroupedRows) {
      load(queries, query_tile(p, job.work), wave_row);
    } else if constexpr (kQueriesInRegisters) {
      load(queries, shared_queries(), wave_row);
    }
    sync_wave();
    if (kQueriesInRegisters) shared.query_ring.release(jobs);
    return true;
  }

  KD_DEVICE const Queries& shared_queries() const { return shared.queries[jobs % kQueryStages]; }

  KD_DEVICE void start_scores() {
    if (kSparse) job.first_key = p.lines[job.line + job.tiles];  // Still encoded.
    operands_in(shared).key_ring.await_full(tiles);
    await_turn();
    const auto keys = transposed(operands_in(shared).keys[tiles % kOperandStages]);
    if constexpr (kQueriesInRegisters) {
      start_product<false>(scores, queries, keys);
    } else {
      const auto own = rows_of<16>(shared_queries(), group * 64);
      start_product<false>(scores, own, keys);
    }
  }

  template <int kPending>
  KD_DEVICE void finish_scores() {
    await_products<kPending>(scores);
    operands_in(shared).key_ring.release(tiles++);
    if (--job.tiles == 0 && !kQueriesInRegisters) shared.query_ring.release(jobs);
    const ListedTile tile = kSparse ? decode(uniform(job.first_key)) : ListedTile{job.first_key, kMayFault};
    job.work.masking = tile.masking;
    make_scores(p, job.work, job.work.first_row + wave_row, tile.first, unmasked, scores);
    job.first_key = tile.first - key_step(p);
  }

  // This and the next are for the last tile whose scores are finished.
  KD_DEVICE void drop_from(Scores& powers) const {
    drop(p, job.work, job.work.first_row + wave_row, job.first_key + key_step(p), powers);
  }

  KD_DEVICE void start_output() {
    operands_in(shared).value_ring.await_full(tiles - 1);
    start_product<true>(output, probabilities,
                        transposed<kColumnMajorV>(operands_in(shared).values[(tiles - 1) % kOperandStages]));
  }

  KD_DEVICE void finish_output(u32 tile) {
    await_products<0>(output);
    operands_in(shared).value_ring.release(tile);
  }

  KD_DEVICE void finish_job(const Work& work, const Softmax<Scores>& ended) {
    if (!looks_right(ended, output)) shared.needs_recompute[wave_row / 16] = true;
    store_output(p, work, work.first_row + wave_row, ended, output);
  }

  const Params& p;
  Shared& shared;
  const int group, wave_row;
  u32 jobs = ~0u;  // The number of the current one.
  u32 tiles = 0;   // Those whose scores are finished, over all jobs.
  Job job;         // What is left of it.
  Range unmasked;
  Softmax<Scores> softmax;
  RegisterTile<Element, 16, kDepth> queries;
  RegisterTile<Element, 16, kBlockN> probabilities;
  Scores scores;
  Accumulator<16, kDimV> output;
};

KD_DEVICE void recompute_own_rows(const Params& p, const Share& share, int wave) {
  constexpr int kRows = kBlockM / kConsumerWaves;
  const auto drawn_after = [&](int item) { return p.next_items[item]; };
  for_each_job(p, share, drawn_after, [&](const Job& job) {
    recompute(p, job.work, job.work.first_row + wave * kRows, kRows, {job.first_key, key_step(p), job.tiles});
  });
}

KD_KERNEL(attention_hopper) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int wave = uniform(wave_id());
  if (wave == 0 && elect_lane()) {
    prefetch_map(p.k_map);
    if (!kGroupedRows) prefetch_map(p.q_map);
    prefetch_map(p.v_map);
    shared.query_ring.init();
    shared.key_ring.init();
    shared.value_ring.init();
    if (kWidens) prepare_widener(shared);
    publish_barriers();
  }
  sync_block();
  start_schedule(p, true, shared.share, [&] {
    if (wave == 1 && (kPaged || elect_lane())) prefetch_first_tiles(p, shared.share);
  });

  if (wave < 4) {
    if constexpr (kStartRegisters < 256) shrink_registers<kProducerRegisters>();
    if (kPaged || (wave == 0 && elect_lane())) produce(p, shared, kPaged ? wave : 0);
  } else if (kWidens && wave >= 4 + kConsumerWaves) {
    shrink_registers<kWidenerRegisters>();
    run_widener(shared);
  } else {
    if constexpr (kStartRegisters < 256) grow_registers<kConsumerRegisters>();
    Either<kDecodesFp8, Fp8Decoder<>, Consumer<>> consumer(p, shared, wave - 4);
    consumer.run();
    // At a head size of 256, keeping `wave` would spill.
    if (consumer.needs_recompute()) recompute_own_rows(p, shared.share, uniform(wave_id()) - 4);
    end_schedule();
  }
}

}  // namespace kd::fmha
