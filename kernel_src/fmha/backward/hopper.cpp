// Attention's backward pass on Hopper. One block stays on each multiprocessor and takes job after job: a tile
// of keys, with the steps of its Walk.
//
// Two consumer warpgroups find the scores transposed, so that P^T and dS^T are left operands in registers:
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dK += dS^T Q     dQ = dS K
//
// dQ takes the dS of both from shared memory. It comes a step late, so that neither waits for the other, and
// one's arithmetic hides behind the other's products. They halve it by rows or by columns, or take it in
// turn.
//
// With kSharedKeys each has the scores of half the queries, and half the columns of dK and dV. Then P passes
// through shared memory too.
#include "fmha/backward/arithmetic.h"
#include "fmha/backward/hopper_transfers.h"
#include "fmha/common/dropout.h"

namespace kd::fmha {

constexpr int kQueries = kSharedKeys ? kBlockM / 2 : kBlockM;  // Of a consumer's scores.
constexpr int kKeyColumns = kSharedKeys ? kWidth / 2 : kWidth;
constexpr bool kDqByColumns = kBlockM == 64 && !kDqInTurn;
constexpr int kDqColumns = kDqByColumns ? kWidth / 2 : kWidth;
// The slopes are taken as the scores are made, so they need dP first.
constexpr bool kHasSlopes = kSoftcap || kScoreMod;

using Scores = Accumulator<16, kQueries>;
using Operand = RegisterTile<Element, 16, kQueries>;
using Dq = Accumulator<16, kDqColumns>;

// A bit for each of a lane's scores: whether dropout keeps it.
class Kept {
 public:
  KD_DEVICE Kept(const Problem& p, const Work& work, int first_row, int first_key) {
    if (!kDropout) return;
    const RandomElement mask = dropout_mask(p, work.batch, work.head);
    const RandomElement first = mask.moved(first_row + Scores::first_column(), first_key + Scores::row(0));
    for_each([&](int slot, int i) {
      bits_[slot] |= u32(is_kept(p, first.moved(Scores::step(i), Scores::row(slot) - Scores::row(0)))) << i;
    });
    for (u32& word : bits_) word = pinned(word);  // So the hashing hides behind the products.
  }

  KD_DEVICE Scores of(Scores x) const {
    if (kDropout)
      for_each([&](int slot, int i) { x.at(slot, i) = bits_[slot] >> i & 1 ? x.at(slot, i) : 0.f; });
    return x;
  }

 private:
  template <class Visit>
  static KD_DEVICE void for_each(Visit visit) {
    KD_UNROLL
    for (int i = 0; i < Scores::kSlots * Scores::kPerRow; ++i) visit(i % Scores::kSlots, i / Scores::kSlots);
  }

  u32 bits_[Scores::kSlots] = {};
};

class Consumer {
 public:
  KD_DEVICE Consumer(const Params& p, Shared& shared, int wave) : p(p), shared(shared), wave(wave) {}

  KD_DEVICE void run() {
    KeyWork keys;
    for (u32 jobs = 0, key_tiles = 0; take_job(shared, jobs, keys);) {
      shared.job_ring.release(jobs++);
      dk = {}, dv = {};
      if (Walk step(p, keys); !step.done()) {
        shared.key_ring.await_full(key_tiles);
        take_step<false>(keys, step.work);
        KD_NO_UNROLL
        for (step = step.next(p); !step.done(); step = step.next(p))
          has_dq() ? take_step<true>(keys, step.work) : take_step<false>(keys, step.work);
        if (has_dq()) {
          Dq dq;
          start_dq(dq, steps - 1);
          finish_dq<0>(dq, steps - 1);
          shared.score_ring.release(steps - 1);
        }
        shared.key_ring.release(key_tiles++);
      }
      const float scale = with_scale(p, p.host_scale);
      store_keys<kHeadQ, kWideDk>(p, keys, p.dk, p.dk_strides, dk, key(), key_column(), scale);
      store_keys<kHeadV, kWideDv>(p, keys, p.dv, p.dv_strides, dv, key(), key_column(), dropout_factor(p));
      sync_wave();
    }
  }

 private:
  // Whether this warpgroup has a part of the last step's dQ.
  KD_DEVICE bool has_dq() const { return !kDqInTurn || (steps - 1) % 2 == wave / 4; }

  // Where this wave's share of each tile starts.
  KD_DEVICE int key() const { return wave * 16 % kBlockN; }
  KD_DEVICE int query() const { return kSharedKeys ? wave / 4 * kQueries : 0; }
  KD_DEVICE int key_column() const { return kSharedKeys ? wave / 4 * kKeyColumns : 0; }
  KD_DEVICE int dq_row() const { return wave * 16 % kBlockM; }
  KD_DEVICE int dq_column() const { return kDqByColumns ? wave / 4 * kDqColumns : 0; }

  template <bool kWithDq>
  KD_DEVICE void take_step(const KeyWork& keys, const Work& work) {
    const u32 n = steps++;
    const QueryTile &q = shared.q[n % kStages], &dout = shared.dout[n % kStages];
    const Statistics& rows = shared.statistics[n % kStages];
    Scores scores, gradients;
    shared.query_ring.await_full(n);
    start_scores(scores, shared.k, q);
    start_scores(gradients, shared.v, dout);
    const Kept kept(p, work, work.first_row + query(), keys.first_key + key());

    await_products<1>(scores);
    if (kHasSlopes) finish_gradients(rows, kept, gradients);
    find_probabilities(keys, work, rows, scores, gradients);
    if (!kHasSlopes) finish_gradients(rows, kept, gradients);
    for_each_place([](int, int, float& x, float weight) { x = weighted(x, weight); }, gradients, scores);
    Operand probabilities = convert<Element>(kept.of(scores)), ds = convert<Element>(gradients);
    start_if<!kSharedKeys>(dv, probabilities, dout);

    auto& tiles = shared.scores[n % 2];
    shared.score_ring.await_empty(n);
    store(tiles[0], ds, key(), query());
    if (kSharedKeys) store(tiles[kSharedKeys], probabilities, key(), query());
    finish_shared_accesses();
    shared.score_ring.announce(n);

    Dq dq;
    if (kWithDq) start_dq(dq, n - 1);
    const auto shared_ds = rows_of<16>(tiles[0], 0),
               shared_probabilities = rows_of<16>(tiles[kSharedKeys], 0);
    if (kSharedKeys) shared.score_ring.await_full(n);
    start_if<kSharedKeys>(dv, shared_probabilities, dout);
    start_if<kSharedKeys>(dk, shared_ds, q);
    start_if<!kSharedKeys>(dk, ds, q);
    if (kWithDq) finish_dq<1 + kSharedKeys>(dq, n - 1);
    last_tile = row_tile(p, keys, work.head, work.first_row);
    await_products<0>(dv), await_products<0>(dk);
    shared.query_ring.release(n);
    if (kWithDq) shared.score_ring.release(n - 1);
  }

  // A product for dK or dV.
  template <bool kIf, class Sums, class Left>
  KD_DEVICE void start_if(Sums& sums, Left& left, const QueryTile& right) const {
    if constexpr (kIf) start_product<true>(sums, left, columns_of<kKeyColumns>(right, key_column()));
  }

  KD_DEVICE void start_scores(Scores& sums, const KeyTile& keys, const QueryTile& queries) const {
    const auto left = rows_of<16>(keys, pinned(key()));  // Else every descriptor is kept in registers.
    start_product<false>(sums, left, transposed(rows_of<kQueries>(queries, query())));
  }

  KD_DEVICE void finish_gradients(const Statistics& rows, const Kept& kept, Scores& gradients) const {
    await_products<0>(gradients);
    gradients = kept.of(gradients);
    gradients.map([&](float dp, int, int r) { return dp * dropout_factor(p) - rows.delta[query() + r]; });
  }

  KD_DEVICE void find_probabilities(const KeyWork& keys, const Work& work, const Statistics& rows,
                                    Scores& scores, Scores& gradients) const {
    const int first_row = work.first_row + query(), first_key = keys.first_key + key();
    TransposedSums<Scores> by_query = {scores};
    const Range unmasked = keys_of_all_rows(p, work, first_row, kQueries);
    make_scores(p, work, first_row, first_key, unmasked, by_query, [&](Stage stage) {
      const auto chain = [&](int key, int r, float& x, float score) {
        x = through(p, stage, x, score, work, first_row + r, first_key + key);
      };
      if (kHasSlopes) for_each_place(chain, gradients, scores);
    });
    scores.map([&](float score, int, int r) {
      return probability_of(p, score, rows.lse[query() + r], rows.ceiling[query() + r]);
    });
  }

  KD_DEVICE void start_dq(Dq& dq, u32 n) const {
    shared.score_ring.await_full(n);
    const auto ds = rows_of<16>(transposed(shared.scores[n % 2][0]), dq_row());
    start_product<false>(dq, ds, columns_of<kDqColumns>(shared.k, dq_column()));
  }

  template <int kPending>
  KD_DEVICE void finish_dq(Dq& dq, u32 n) const {
    await_products<kPending>(dq);
    // The one buffer is free when the step before has left it. Without it, the writer gives this step's turn.
    if (kWriterWaves) shared.dq_ring.await_empty(n + (kStagedDq ? 1 : 2));
    if (kDimQ == kWidth || dq_column() < kDimQ) {
      if (kStagedDq) Totals<kDimQ>{shared.dq}.write(dq, dq_row(), dq_column()), finish_shared_accesses();
      if (!kStagedDq) dq_totals_of(p, last_tile).add(dq, dq_row(), dq_column());
    }
    if (kHandsOverDq) shared.dq_ring.full[n % 2].arrive();
    if (kWriterWaves && !kHandsOverDq) shared.dq_ring.announce(n);
  }

  const Params& p;
  Shared& shared;
  const int wave;
  u32 steps = 0;      // Over all jobs.
  int last_tile = 0;  // Of the rows of the last step.
  Accumulator<16, kKeyColumns> dk, dv;
};

KD_KERNEL(attention_backward_hopper) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int wave = uniform(wave_id());
  if (wave == 0 && elect_lane()) {
    shared.job_ring.init(), shared.key_ring.init(), shared.query_ring.init();
    shared.score_ring.init(), shared.dq_ring.init();
    publish_barriers();
  }
  sync_block();
  await_previous_launch();
  allow_next_launch();

  if (wave < 4) {
    shrink_registers<24>();
    if (wave == 0) {
      if (elect_lane()) draw_jobs(p, shared);
    } else if (wave == 1) {
      load_jobs(p, shared);
    } else if (kWriterWaves) {
      write_jobs(p, shared, wave - 2);
    }
  } else {
    grow_registers<240>();
    Consumer(p, shared, u32(wave - 4) % kConsumerWaves).run();
  }
}

}  // namespace kd::fmha
