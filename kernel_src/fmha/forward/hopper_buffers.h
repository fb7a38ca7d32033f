// What hopper.cpp takes, and its shared memory.
#pragma once

#include "fmha/forward/schedule.h"
#include "tile/softmax.h"
#include "tile/warpgroup.h"

namespace kd::fmha {

KD_CONSTANT(kThreads, 384);
KD_CONSTANT(kQueryStages, 1);
KD_CONSTANT(kKeyPanel, 64);    // The columns of a box of `k_map`.
KD_CONSTANT(kValuePanel, 64);  // Of `v_map`.

struct Params : Scheduled {
  TensorMap q_map, k_map, v_map;
  TensorMap v_row_map;  // With kPaged: boxes of one key.
  int v_on_lines;       // Whether the rows of V start on cache lines.
  int piece_keys;       // See hopper_pages.h.
  // Where items differ in length, blocks draw them from the counter, and note which one followed each.
  i32 *item_counter, *next_items;
};

// The two ways with an fp8 cache: see hopper_widener.h and hopper_fp8_decoder.h.
constexpr bool kWidens = kFp8Cache && !kCanSplit, kDecodesFp8 = kFp8Cache && kCanSplit;

constexpr int kConsumers = kThreads / kWarpgroupSize - 1 - kWidens, kConsumerWaves = 4 * kConsumers;
constexpr int kProducerWaves = kPaged ? 4 : 1, kWidenerWaves = 4;
static_assert(kBlockM == (kDecodesFp8 ? 16 : 64 * kConsumers));

constexpr int kDepth = (kHeadQ + 15) / 16 * 16;  // Of the first product.
// Grouped rows make no box, so the consumer reads those itself, and this shrinks to one unused atom.
using QueryTile = SharedTile<Element, kGroupedRows ? 8 : kBlockM, kGroupedRows ? 64 : kDepth, Swizzled<>>;
static_assert(kQueriesInRegisters || !kGroupedRows);
using KeyTile = SharedTile<Stored, kBlockN, kDepth, Swizzled<kKeyPanel>>;
using ValueTile = SharedTile<Stored, kColumnMajorV ? kDimV : kBlockN, kColumnMajorV ? kBlockN : kDimV,
                             Swizzled<kValuePanel>>;

// Tiles of keys go from the last to the first, and are counted from the last visible key. So no tile reaches
// beyond the sequence, where a cache may hold NaN, and before its start TMA reads zeros.
struct Job {
  Work work;
  int first_key;  // Of the first tile to be taken.
  int tiles;      // 0 after the last job.
  int line;       // With kSparse, where the tiles are listed.
};

constexpr int kOperandStages = kWidens ? 2 : kStages;  // Of the tiles that the consumers read.

struct Widened {
  SharedTile<Element, kBlockN, kDepth, Swizzled<>> keys[kOperandStages];
  SharedTile<Element, kBlockN, kDimV, Swizzled<>> values[kOperandStages];
  Ring<kOperandStages, kConsumerWaves, kWidenerWaves> key_ring, value_ring;
};

// What each wave of the fp8 decoder has found from its slice of the keys.
struct Slices {
  Vec<float, 4> sums[kConsumerWaves][16][kDimV / 4];
  Denominator denominators[kConsumerWaves][16];
};

struct Shared {
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  Job jobs[kQueryStages];  // They travel with the queries.
  Share share;
  int drawn_items[2];  // From the producer's wave that draws them to the others.
  Ring<kQueryStages, kConsumerWaves, 1, true> query_ring;
  Ring<kStages, kWidens ? kWidenerWaves : kConsumerWaves, kProducerWaves> key_ring, value_ring;
  bool needs_recompute[kConsumerWaves];  // The consumers have no register for it.
  bool ends[kStages];                    // Tells the widener that no tile has come, and none will.
  Either<kWidens, Widened, Either<kDecodesFp8, Slices, bool>> for_fp8;
};
KD_SHARED_BYTES(sizeof(Shared));

// What holds the consumers' `keys` and `values`, and their rings.
template <class Buffers>
KD_DEVICE auto& operands_in(Buffers& shared) {
  if constexpr (kWidens) {
    return shared.for_fp8;
  } else {
    return shared;
  }
}

}  // namespace kd::fmha
