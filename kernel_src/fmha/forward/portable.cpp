// Flash attention on a wave's matrix unit: the same text for mma, MFMA and WMMA.
//
// Each wave owns kWaveRows of the block's rows. The tiles of K and V go from the last keys to the first,
// because under a causal mask the largest scores tend to be near the diagonal.
#include "fmha/forward/recompute.h"
#include "fmha/forward/schedule.h"
#include "tile/alternating.h"
#include "tile/product.h"

namespace kd::fmha {

KD_CONSTANT(kMatrixSize, 16);  // The side of one instruction.
// So many waves take the same rows, each with a part of the output's columns. All of them form the scores.
KD_CONSTANT(kColumnParts, 1);

struct Params : Scheduled {
  int resident_blocks;  // So many fit on the GPU at once.
};

constexpr int kWaveRows = kBlockM * kColumnParts / (kThreads / kWaveSize),
              kWaveColumns = kDimV / kColumnParts;
using Scores = Accumulator<kWaveRows, kBlockN, kMatrixSize>;
using Output = Accumulator<kWaveRows, kWaveColumns, kMatrixSize>;

// The second product wants consecutive keys in a lane. Column-major V has them; row-major V is transposed by
// the load from shared memory where the hardware can or a value fills a word, else on its way there.
constexpr bool kLoadsTransposed = Matrix<Element, kMatrixSize>::kLoadsTransposed || sizeof(Element) == 4;
using ValueLayout = Either<kLoadsTransposed, ForTransposing<kDimV, kMatrixSize>, ColumnMajor>;
using ValuesByKey = SharedTile<Element, kBlockN, kDimV, ValueLayout>;

struct Shared {
  SharedTile<Element, kBlockN, kDimQ> keys[kStages];
  Either<kColumnMajorV, SharedTile<Element, kDimV, kBlockN>, ValuesByKey> values[kStages];
  SharedTile<Element, kBlockM, kDimQ> queries;  // The launch has no room for them if kQueriesInRegisters.
};
constexpr int kTileBytes = sizeof(Shared) - (kQueriesInRegisters ? sizeof(Shared::queries) : 0);
KD_SHARED_BYTES(kTileBytes + (kHasShares ? sizeof(Share) : 0));

KD_DEVICE int own_first_row() { return uniform(wave_id()) / kColumnParts * kWaveRows; }
KD_DEVICE Range own_columns() {
  // An unused shuffle would stay, and cost sm_80 a register.
  const int first = kColumnParts > 1 ? uniform(wave_id()) % kColumnParts * kWaveColumns : 0;
  return {first, min(first + kWaveColumns, kHeadV)};
}

// The tiles of keys that some of these rows see.
KD_DEVICE Range visible_tiles(const Params& p, const Work& work, int first_row, int rows) {
  const Range keys = keys_of_rows(p, work, first_row, rows);
  const int first = keys.begin / kBlockN;
  return {first, keys.end > keys.begin ? ceil_div(keys.end, kBlockN) : first};
}
// Those that this block takes.
KD_DEVICE Range own_tiles(const Params& p, const Work& work) {
  return share_of(p, work, visible_tiles(p, work, work.first_row, kBlockM));
}

// Lengths and pages may be stale here, which only wastes the hint.
KD_DEVICE void prefetch_first_tiles(const Params& p, const Share& share) {
  Work work;
  if (!find_first_work(p, share, work)) return;
  const Range tiles = own_tiles(p, work);
  for (int tile = tiles.end - 1; tile >= max(tiles.begin, tiles.end - kPrefetchTiles); --tile) {
    prefetch(key_tile<true>(p, work, tile * kBlockN), kBlockN);
    prefetch(value_tile<true>(p, work, tile * kBlockN), kColumnMajorV ? kDimV : kBlockN);
  }
}

// The wave's queries as the left operand.
KD_DEVICE auto load_queries(const Params& p, const Work& work, Shared& shared, int wave_row) {
  if constexpr (kQueriesInRegisters) {
    RegisterTile<Element, kWaveRows, kDimQ, kMatrixSize> queries;
    load(queries, query_tile(p, work), wave_row);
    arrived(queries);
    return queries;
  } else {
    return rows_of<kWaveRows>(shared.queries, wave_row);
  }
}

KD_DEVICE void finish(const Params& p, const Work& work, const Softmax<Scores>& softmax, Output& output) {
  const int first_row = work.first_row + own_first_row();
  // This only saves time. With more rows there are no registers left for it.
  if (kWaveRows == kMatrixSize && first_row >= row_count(p, work)) return;
  const bool right = looks_right(softmax, output);
  store_output(p, work, first_row, softmax, output, own_columns());
  if (!wave_any(!right)) return;
  const Range tiles = own_tiles(p, work);
  const KeyTiles taken = {(tiles.end - 1) * kBlockN, kBlockN, tiles.end - tiles.begin};
  recompute(p, work, first_row, kWaveRows, taken, own_columns());
}

// What comes from shared memory would take vector registers.
template <class T>
KD_DEVICE void make_uniform(T& value) {
  struct Words {
    int at[sizeof(T) / 4];
  } words = bit_cast<Words>(value);
  KD_UNROLL
  for (int& word : words.at) word = uniform(word);
  value = bit_cast<T>(words);
}

// Takes the work at the cursor.
KD_DEVICE void attend(const Params& p, const Share& share, Cursor& cursor) {
  const Cursor at = cursor;
  Work work;
  if (!take_work(reloaded(p), share, cursor, work)) return;
  if (kHasShares) make_uniform(work), make_uniform(cursor);
  const int line = kSparse ? line_of(p, work) : 0;
  const Range steps = kSparse ? Range{0, word_at(p, line)} : own_tiles(p, work);
  const auto tile_at = [&](int step) {
    return kSparse ? decode(word_at(p, line + 1 + step)) : ListedTile{step * kBlockN, kMayFault};
  };
  const int wave_row = own_first_row(), first_row = work.first_row + wave_row;
  const Range wave_tiles = visible_tiles(p, work, first_row, kWaveRows);
  const Range unmasked = keys_of_all_rows(p, work, first_row, kWaveRows);

  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if constexpr (!kQueriesInRegisters) load_async(shared.queries, query_tile(p, work));
  work.k_start = per_wave(work.k_start);
  const auto& own = loaded_once(p);
  const auto keys_at = [&](int step) { return key_tile(own, work, tile_at(step).first); };
  const auto values_at = [&](int step) { return value_tile(own, work, tile_at(step).first); };
  AlternatingPipeline pipeline(shared.keys, keys_at, shared.values, values_at, steps.begin, steps.end);
  const auto queries = load_queries(p, work, shared, wave_row);
  Softmax<Scores> softmax;
  start_softmax(p, work, first_row, softmax);
  Output output = {};

  constexpr int kFew = !kQueriesInRegisters;  // Registers are short then, so few loads go at once.
  for (; !pipeline.done(); pipeline.advance()) {
    const ListedTile tile = tile_at(pipeline.step());
    // Else the wave only helps to load.
    const bool visible = contains(wave_tiles, kSparse ? u32(tile.first) / kBlockN : pipeline.step());
    Scores scores;
    // The product starts from zeros of its own. CDNA would execute these too; RDNA spills without them.
    if (kWaveSize == 32) scores = {};
    const auto& keys = pipeline.first();
    if (visible) scores = {}, multiply_add<2 * kFew>(scores, queries, transposed(keys));
    const auto& values = pipeline.second();
    if (!visible) continue;
    work.masking = tile.masking;
    make_scores(p, work, first_row, tile.first, unmasked, scores);
    softmax.update(own.to_exponent, scores, output);
    drop(p, work, first_row, tile.first, scores);
    multiply_add<kFew>(output, convert<Element, false>(scores),
                       columns_of<kWaveColumns>(transposed<kColumnMajorV>(values), own_columns().begin));
  }
  wait_copies<0>();
  // Only in plain decoding has the main loop registers for what only the stores need.
  Cursor again = {pinned(kHasShares ? at.item : block_x()), at.step};
  if (!kCanSplit || kHasBias) take_work(reloaded(p), share, again, work);
  finish(reloaded(p), work, softmax, output);
}

KD_KERNEL(attention) {
  Share& share = *reinterpret_cast<Share*>(shared_memory() + kTileBytes);
  start_schedule(reloaded(p), block_x() < p.resident_blocks, share, [&] { prefetch_first_tiles(p, share); });
  Cursor cursor = first_cursor(p, share);
  while (is_inside(reloaded(p), share, cursor)) {
    attend(reloaded(p), share, cursor);
    if (!kHasShares) break;
    sync_block();
  }
  end_schedule();
}

}  // namespace kd::fmha
