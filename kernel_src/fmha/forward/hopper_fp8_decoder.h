// The consumers of hopper.cpp when they decode from an fp8 cache. A warpgroup of 64 rows, with a widener
// ahead of it, could not keep up with memory. So here a job has 16 rows, and each wave takes a slice of every
// tile's keys, widens it in registers, and multiplies by mma. At a job's end the waves join their sums.
#pragma once

#include "arch/fp8.h"
#include "fmha/common/tensors.h"
#include "fmha/forward/epilogue.h"
#include "fmha/forward/hopper_buffers.h"

namespace kd::fmha {

// A template, so that it need not compile for other kernels.
template <class Buffers = Shared, int kKeys = kBlockN / kConsumerWaves>
class Fp8Decoder {
 public:
  KD_DEVICE Fp8Decoder(const Params& p, Buffers& shared, int wave) : p(p), shared(shared), wave(wave) {}

  KD_DEVICE void run() {
    for (u32 jobs = 0, tile = 0;; ++jobs) {
      shared.query_ring.await_full(jobs);
      const Job job = shared.jobs[jobs % kQueryStages];
      const int count = uniform(job.tiles);
      if (count == 0) return;
      sync_wave();
      shared.query_ring.release(jobs);
      start_job(job.work);
      int first_key = job.first_key + wave * kKeys;
      for (const u32 end = tile + count; tile != end; ++tile, first_key -= kBlockN)
        take_tile(job.work, tile, first_key);
      finish_job(job.work);
      sync_wave();  // Else the compiler takes the loop for divergent.
    }
  }

  // Whether any wave has stored a row that recompute.h must look at.
  KD_DEVICE bool needs_recompute() const {
    const bool own = wave_any(!all_finite);
    if (lane_id() == 0) shared.needs_recompute[wave] = own;
    await_others();
    return wave_any(shared.needs_recompute[lane_id() % kConsumerWaves]);
  }

 private:
  using Unit = Matrix<Element, 16>;
  using Scores = Accumulator<16, kKeys>;

  static KD_DEVICE void await_others() { wait_at(1, kConsumerWaves * kWaveSize); }

  // Of every 16 columns a lane gets four neighbours from K, where mma expects two pairs that lie apart. A sum
  // does not care for its order, so Q is taken likewise.
  KD_DEVICE void start_job(const Work& work) {
    constexpr int kRun = kHeadQ % 4 ? 1 : 4;
    const auto source = query_tile(p, work);
    KD_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const Element* row = source.row(min(Unit::row(slot), source.rows - 1));
      KD_UNROLL
      for (int k = 0; k < kDimQ / 16; ++k) {
        Vec<Vec<Element, kRun>, 4 / kRun> runs = {};
        KD_UNROLL
        for (int i = 0; i < 4 / kRun; ++i) {
          const int column = 16 * k + lane_id() % 4 * 4 + i;
          if (column < kHeadQ) runs[i] = load<Vec<Element, kRun>>(row + column);
        }
        const auto pairs = bit_cast<Vec<u32, 2>>(runs);
        queries[k][slot] = pairs[0], queries[k][slot + 2] = pairs[1];
      }
    }
    start_softmax(p, work, work.first_row, softmax);
    if (wave > 0) softmax.reset();  // A sink counts once.
    unmasked = keys_of_all_rows(p, work, work.first_row, 16);
    output = {};
  }

  // 16 of the wave's keys by 32 columns: words 0 and 1 have the first 16 columns, and the even ones keys 0
  // to 7.
  template <bool kTransposed, class Tile>
  KD_DEVICE Vec<u32, 4> load_bytes(const Tile& tile, int key, int column) const {
    const u32 own = Tile::offset(wave * kKeys + lane_id() % 16, lane_id() / 16 * 16);
    const u32 swizzled = own ^ (own >> 3 & (Tile::kRowBytes - 16)), within = column % Tile::kPanelColumns;
    return load_matrices<kTransposed>(tile.bytes + (swizzled ^ within) + Tile::offset(key, column - within));
  }

  KD_DEVICE void take_tile(const Work& work, u32 tile, int first_key) {
    shared.key_ring.await_full(tile);
    Scores scores = {};
    KD_UNROLL
    for (int i = 0; i < kKeys / 16 * kDimQ / 32; ++i) {
      const int n = i % (kKeys / 16), k = i / (kKeys / 16) * 2;
      const auto words = load_bytes<false>(shared.keys[tile % kStages], 16 * n, 16 * k);
      Unit::multiply(scores.fragments[0][n], queries[k], widen8<Element>(words[0], words[1]));
      Unit::multiply(scores.fragments[0][n], queries[k + 1], widen8<Element>(words[2], words[3]));
    }
    make_scores(p, work, work.first_row, first_key, unmasked, scores);
    softmax.update(p.to_exponent, scores, output);
    drop(p, work, work.first_row, first_key, scores);
    const auto probabilities = convert<Element>(scores);

    shared.value_ring.await_full(tile);
    KD_UNROLL
    for (int k = 0; k < kKeys / 16; ++k) {
      // A word has two columns of two keys, and is sorted by column. The rest of a page may hold NaN, so keys
      // beyond the sequence become zeros.
      const auto sorted = [&](u32 word, int step) {
        const int left = work.seqlen_k - (first_key + 16 * k + Scores::first_column() + step);
        const u32 inside = !kPaged || left > 1 ? ~0u : left == 1 ? 0x00ff00ffu : 0u;
        return widen4<Element>(pick_bytes<0x3120>(word, 0) & inside);
      };
      KD_UNROLL
      for (int n = 0; n < kDimV / 16; n += 2) {
        const auto words = load_bytes<true>(shared.values[tile % kStages], 16 * k, 16 * n);
        KD_UNROLL
        for (int half = 0; half < 2; ++half) {
          const auto near = sorted(words[2 * half], 0), far = sorted(words[2 * half + 1], 8);
          Unit::multiply(output.fragments[0][n + half], probabilities.fragments[0][k],
                         {{near[0], far[0], near[1], far[1]}});
        }
      }
    }
    finish_shared_accesses(), sync_wave();
    shared.key_ring.release(tile), shared.value_ring.release(tile);
  }

  // The first half of each of the output's fragments has the even columns, and the second the odd ones.
  KD_DEVICE void finish_job(const Work& work) {
    const int rows = min(row_count(p, work) - work.first_row, 16);
    auto& slices = shared.for_fp8;
    await_others();  // They have read the last job's.
    KD_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const int row = Unit::row(slot), e = 2 * slot;
      const Denominator denominator = softmax.denominator(slot);
      if (row >= rows) continue;
      if (lane_id() % 4 == 0) slices.denominators[wave][row] = denominator;
      KD_UNROLL
      for (int n = 0; n < kDimV / 16; ++n) {
        const auto& sums = output.fragments[0][n];
        slices.sums[wave][row][4 * n + lane_id() % 4] = {{sums[e], sums[e + 4], sums[e + 1], sums[e + 5]}};
      }
    }
    await_others();
    KD_NO_UNROLL
    for (int i = wave * kWaveSize + lane_id(); i < rows * kDimV / 4; i += kConsumerWaves * kWaveSize) {
      const int row = i / (kDimV / 4), run = i % (kDimV / 4);
      PartialRow<4> joined = {{}, {-infinity(), 0.f}};
      KD_UNROLL
      for (int other = 0; other < kConsumerWaves; ++other) {
        const auto sums = slices.sums[other][row][run];
        joined.add({{sums[0], sums[1], sums[2], sums[3]}, slices.denominators[other][row]});
      }
      store_run({p, work, row_at(p, work, work.first_row + row)}, 4 * run, joined);
    }
  }

  KD_DEVICE void store_run(const Destination& to, int column, PartialRow<4>& joined) {
    if (!is_sound(to.work)) joined.denominator.sum = not_a_number();
    const float factor = joined.denominator.reciprocal() * dropout_factor(p) * value_scale(p, to.work);
    Vec<float, 4> values;
    KD_UNROLL
    for (int i = 0; i < 4; ++i) all_finite &= is_finite(values[i] = joined.values[i] * factor);
    if (column == 0) to.set_denominator(joined.denominator);
    if (to.is_part()) return store(to.part() + column, values);
    KD_UNROLL
    for (int i = 0; i < 4 && column + i < kHeadV; ++i)
      to.out()[(column + i) * p.out_strides[kColumn]] = from_float<Element>(values[i]);
  }

  const Params& p;
  Buffers& shared;
  const int wave;
  bool all_finite = true;
  Range unmasked;
  Softmax<Scores> softmax;
  typename Unit::A queries[kDimQ / 16];
  Accumulator<16, kDimV> output;
};

}  // namespace kd::fmha
