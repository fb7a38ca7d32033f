// Flash attention on a wave's matrix unit: the same text for mma, MFMA and WMMA.
//
// Each wave owns kStrips strips of the block's rows. Tiles of K and V pass through kStages buffers each, from
// the last keys to the first, because under a causal mask the largest scores tend to be near the diagonal.
#include "fmha/epilogue.h"
#include "fmha/queries.h"
#include "fmha/recompute.h"
#include "fmha/skewed_copy.h"
#include "fmha/sources.h"

namespace kd::fmha {

constexpr int kWaveRows = kBlockM / (kThreads / kWaveSize), kStrips = kWaveRows / Unit::kM;
constexpr int kKeyTiles = kBlockN / Unit::kN;
constexpr int kQuerySteps = kDimQ / Unit::kK, kStepsPerTile = Unit::kN / Unit::kK;

// The second product wants consecutive keys in a lane. Column-major V has them; row-major V is transposed by
// the load from shared memory where the hardware can, else on its way there.
constexpr bool kTransposingLoads = !kColumnMajorV && Unit::kLoadsTransposed;
using QueryCopy = TileCopy<kBlockM, kDimQ, kHeadQ>;
using KeyCopy = TileCopy<kBlockN, kDimQ, kHeadQ>;
using ValueCopy = TileCopy<kColumnMajorV ? kDimV : kBlockN, kColumnMajorV ? kBlockN : kDimV,
                           kColumnMajorV ? kBlockN : kHeadV, !kColumnMajorV && !kTransposingLoads>;
using SkewedValues = SkewedCopy<kDimV, kBlockN, ValueCopy::kStride>;

struct alignas(16) Tiles {
  Element keys[kStages][KeyCopy::kElements];
  Element values[kStages][ValueCopy::kElements];
  Element queries[kQueriesInRegisters ? kChunk : QueryCopy::kElements];
};
static_assert(sizeof(Tiles) == kSharedBytes);
static_assert(kStages == 1 || kHasAsyncCopy, "registers hold one tile at a time");

using QueryOperands = Unit::A[kStrips][kQuerySteps];
using Scores = Fragment[kStrips][kKeyTiles];

KD_DEVICE void multiply_keys(Scores& scores, const QueryOperands& held, const Element* queries,
                             const Element* keys) {
  KD_UNROLL
  for (int step = 0; step < kQuerySteps; ++step) {
    if (!kQueriesInRegisters && step % 2 == 0) schedule_fence();
    Unit::A query[kStrips];
    KD_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const int at = s * Unit::kM * QueryCopy::kStride + step * Unit::kK;
      query[s] = kQueriesInRegisters ? held[s][step] : Unit::load_a(queries + at, QueryCopy::kStride);
    }
    KD_UNROLL
    for (int n = 0; n < kKeyTiles; ++n) {
      const Unit::B key =
          Unit::load_b(keys + n * Unit::kN * KeyCopy::kStride + step * Unit::kK, KeyCopy::kStride);
      KD_UNROLL
      for (int s = 0; s < kStrips; ++s) Unit::multiply(scores[s][n], query[s], key);
    }
  }
}

template <class U = Unit>
KD_DEVICE Unit::B load_values(const Element* values, int key, int column) {
  if constexpr (!kColumnMajorV && U::kLoadsTransposed) {
    return U::load_b_transposed(values + key * ValueCopy::kStride + column, ValueCopy::kStride);
  } else {
    return U::load_b(values + column * ValueCopy::kStride + key, ValueCopy::kStride);
  }
}

KD_DEVICE void multiply_values(OutputStrip (&output)[kStrips], const Scores& weights, const Element* values) {
  KD_UNROLL
  for (int step = 0; step < kKeyTiles * kStepsPerTile; ++step) {
    if (!kQueriesInRegisters) schedule_fence();
    Unit::A weight[kStrips];
    KD_UNROLL
    for (int s = 0; s < kStrips; ++s)
      weight[s] = Unit::as_operand(weights[s][step / kStepsPerTile], step % kStepsPerTile);
    KD_UNROLL
    for (int n = 0; n < kOutputTiles; ++n) {
      const Unit::B value = load_values(values, step * Unit::kK, n * Unit::kN);
      KD_UNROLL
      for (int s = 0; s < kStrips; ++s) Unit::multiply(output[s][n], weight[s], value);
    }
  }
}

// The tiles of keys that this block takes.
KD_DEVICE Range own_tiles(const Params& p, const Work& work) {
  const Range keys = keys_of_rows(p, work, work.first_row, kBlockM);
  const int first = keys.begin / kBlockN,
            count = keys.end > keys.begin ? ceil_div(keys.end, kBlockN) - first : 0;
  const Range share = share_of(p, work, count);
  return {first + share.begin, first + share.end};
}

KD_DEVICE auto key_tile(const Params& p, const Work& work, int tile) {
  return keys_of<kHeadQ>(p, work, p.k, p.k_strides, p.k_aligned, tile * kBlockN);
}
KD_DEVICE auto value_tile(const Params& p, const Work& work, int tile) {
  return keys_of<kHeadV, kColumnMajorV>(p, work, p.v, p.v_strides, p.v_aligned, tile * kBlockN);
}

// Calls act(source) if this tile of V is a skewed one, and tells whether it is.
template <class Act>
KD_DEVICE bool if_skewed(const Params& p, const Work& work, int tile, Act act) {
  if constexpr (kColumnMajorV && kHasAsyncCopy) {
    if (p.v_aligned) return false;
    const auto source = value_tile(p, work, pinned(tile));  // Else its address takes registers throughout.
    if (!SkewedValues::serves(source, tile * kBlockN)) return false;
    act(source);
    return true;
  } else {
    return false;
  }
}

// A block may start while the launch ahead is ending and memory has time to spare. Lengths and pages that it
// reads this early may be stale, which only wastes the hint.
KD_DEVICE void prefetch_first_tiles(const Params& p) {
  Work work;
  if (block_x() >= p.resident_blocks || !find_work(p, block_x(), work)) return;
  const Range tiles = own_tiles(p, work);
  for (int tile = tiles.end - 1; tile >= max(tiles.begin, tiles.end - kPrefetchTiles); --tile) {
    KeyCopy::prefetch(key_tile(p, work, tile));
    ValueCopy::prefetch(value_tile(p, work, tile));
  }
}

// What follows the main loop, for the wave whose rows start `wave_row` into the block's.
KD_DEVICE void finish(const Params& p, const Work& work, int wave_row, const Softmax (&softmax)[kStrips],
                      OutputStrip (&output)[kStrips]) {
  const int first_row = work.first_row + wave_row;
  // This only saves time. With more strips there are no registers left for it.
  if (kStrips == 1 && first_row >= row_count(p, work)) return;
  bool right = true;
  KD_UNROLL
  for (int s = 0; s < kStrips; ++s) {
    right &= looks_right(softmax[s], output[s]);
    store_output(p, work, first_row + s * Unit::kM, softmax[s], output[s]);
  }
  if (!wave_any(!right)) return;
  const Range tiles = own_tiles(p, work);
  recompute(p, work, first_row, kWaveRows, {(tiles.end - 1) * kBlockN, kBlockN, tiles.end - tiles.begin});
}

KD_DEVICE void attend(const Params& p) {
  if constexpr (kPrefetchTiles > 0) prefetch_first_tiles(p);
  await_previous_launch();
  allow_next_launch();
  Work work;
  if (!find_work(reloaded(p), block_x(), work)) return;
  const Range tiles = own_tiles(p, work);
  const int wave_row = uniform(wave_id()) * kWaveRows, first_row = work.first_row + wave_row;
  const Range wave_keys = keys_of_rows(p, work, first_row, kWaveRows);
  const Range unmasked = keys_of_all_rows(p, work, first_row, kWaveRows);

  Tiles& shared = *reinterpret_cast<Tiles*>(shared_memory());
  KeyCopy key_copy;
  ValueCopy value_copy;
  const auto start_keys = [&](int tile, int stage) {
    if (tile >= tiles.begin) key_copy.start(key_tile(p, work, tile), shared.keys[stage]);
    commit_copies();
  };
  const auto start_values = [&](int tile, int stage) {
    const auto start_skewed = [&](const StridedSource& source) {
      SkewedValues::start(source, shared.values[stage]);
    };
    if (tile >= tiles.begin && !if_skewed(p, work, tile, start_skewed))
      value_copy.start(value_tile(p, work, tile), shared.values[stage]);
    commit_copies();
  };
  // Waits for the oldest tile. After the barrier that follows, the buffer of the tile before it is free too.
  const auto await_tile = [] { wait_copies<2 * kStages - 2>(); };

  if constexpr (!kQueriesInRegisters) {
    QueryCopy query_copy;
    query_copy.start(queries_of(p, work), shared.queries);
    query_copy.finish(shared.queries);
  }
  KD_NO_UNROLL
  for (int stage = 0; stage < kStages; ++stage) {
    start_keys(tiles.end - 1 - stage, stage);
    key_copy.finish(shared.keys[stage]);
    if (stage + 1 < kStages) start_values(tiles.end - 1 - stage, stage);
  }
  QueryOperands queries;
  Softmax softmax[kStrips];
  OutputStrip output[kStrips] = {};
  KD_UNROLL
  for (int s = 0; s < kStrips; ++s) {
    if (kQueriesInRegisters) load_query_operands(queries_of(p, work), wave_row + s * Unit::kM, queries[s]);
    softmax[s].start(p, work, first_row + s * Unit::kM);
  }

  for (int tile = tiles.end - 1, stage = 0; tile >= tiles.begin;
       --tile, stage = stage + 1 < kStages ? stage + 1 : 0) {
    const int first_key = tile * kBlockN, stage_before = (stage ? stage : kStages) - 1;
    // A wave whose rows see none of these keys only helps to load them.
    const bool visible = first_key < wave_keys.end && first_key + kBlockN > wave_keys.begin;
    Scores scores = {};

    await_tile();
    sync_block();
    start_values(tile - (kStages - 1), stage_before);
    if (visible)
      multiply_keys(scores, queries, shared.queries + wave_row * QueryCopy::kStride, shared.keys[stage]);
    value_copy.finish(shared.values[stage_before]);

    await_tile();
    if_skewed(p, work, tile,
              [&](const StridedSource& source) { SkewedValues::straighten(source, shared.values[stage]); });
    sync_block();
    start_keys(tile - kStages, stage);
    if (visible) {
      KD_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        make_scores(p, work, first_row + s * Unit::kM, first_key, unmasked, scores[s]);
        softmax[s].update(p, scores[s]).apply(output[s]);
      }
      multiply_values(output, scores, shared.values[stage]);
    }
    key_copy.finish(shared.keys[stage]);
  }
  wait_copies<0>();
  // In prefill the main loop has no registers for what only the stores need.
  if (!kCanSplit) find_work(reloaded(p), pinned(block_x()), work);
  finish(reloaded(p), work, uniform(wave_id()) * kWaveRows, softmax, output);
}

}  // namespace kd::fmha

KD_KERNEL(attention) { kd::fmha::attend(p); }
