// The shared memory of hopper.cpp.
#pragma once

#include "arch/pipeline.h"
#include "arch/warpgroup_matrix.h"
#include "fmha/work.h"

namespace kd::fmha {

constexpr int kConsumers = kBlockM / 64, kConsumerWaves = kConsumers * kWarpgroupSize / kWaveSize;
static_assert(kThreads == (kConsumers + 1) * kWarpgroupSize);

constexpr bool kStagedV = kStagingBuffers > 0;
constexpr int kProducerWaves = kPaged ? 4 : 1;

// The consumers share what the producer's warpgroup leaves of the registers that the block starts with.
constexpr bool kRoomyMovers = kStagedV && kConsumers == 2 && kBlockN > 64 && !kHasBias;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : kRoomyMovers ? 40 : 24;
constexpr int kStartRegisters = 65536 / kMinBlocks / kThreads / 8 * 8;
constexpr int kConsumerRegisters =
    (kStartRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;
static_assert(kConsumerRegisters < 256);

// A tile as the copy engine leaves it: in panels of kPanel columns, each with all the rows.
template <int kRows, int kColumns, int kPanel = 64>
struct alignas(1024) Panels {
  static constexpr int kCount = (kColumns + kPanel - 1) / kPanel;
  static constexpr int kRowBytes = kPanel * sizeof(Element), kPanelBytes = kRows * kRowBytes;
  char bytes[kCount][kPanelBytes];

  // Copies a box of the map into each panel, from the tile's row `to_row` on.
  template <bool kReadOnce = kCanSplit>
  KD_DEVICE void copy(const TensorMap& map, Barrier& barrier, int batch, int head, int row, int column,
                      int to_row) {
    KD_UNROLL
    for (int i = 0; i < kCount; ++i)
      copy_box<kReadOnce>(bytes[i] + to_row * kRowBytes, map, barrier, batch, head, row, column + i * kPanel);
  }

  // The whole tile.
  template <bool kReadOnce = kCanSplit>
  KD_DEVICE void load(const TensorMap& map, Barrier& barrier, int batch, int head, int row, int column) {
    barrier.arrive_and_expect(sizeof(bytes));
    copy<kReadOnce>(map, barrier, batch, head, row, column, 0);
  }

  // Only as far as the L2 cache.
  static KD_DEVICE void prefetch(const TensorMap& map, int batch, int head, int row, int column) {
    KD_UNROLL
    for (int i = 0; i < kCount; ++i) prefetch_box(map, batch, head, row, column + i * kPanel);
  }

  // The operand for a sum over columns 16 `step` and the 15 after it.
  KD_DEVICE u64 across(int step, int first_row = 0) const {
    const int offset = 16 * step / kPanel * kPanelBytes + 16 * step % kPanel * sizeof(Element);
    return describe_matrix<kRowBytes>(shared_address(this) + first_row * kRowBytes, offset);
  }
  // The transposed operand, for a sum over rows.
  KD_DEVICE u64 down(int step) const {
    return describe_matrix<kRowBytes>(shared_address(this), 16 * step * kRowBytes, kPanelBytes);
  }
};

// Grouped rows make no box, so the consumer reads those itself, and this shrinks to one unused atom.
using QueryTile = Panels<kGroupedRows ? 8 : kBlockM, kGroupedRows ? 64 : kDimQ>;
static_assert(kQueriesInRegisters || !kGroupedRows);
using KeyTile = Panels<kBlockN, kDimQ>;
using ValueTile = Panels<kColumnMajorV ? kDimV : kBlockN, kColumnMajorV ? kBlockN : kDimV, kValuePanel>;

// Guards kSlots buffers that are used in turn; use number `n` is of buffer n % kSlots. A wave's
// products end together, so one lane releases their operands; what lanes read themselves, kEachLane releases.
template <int kSlots, bool kEachLane = false, int kWriters = 1, int kReaderWaves = kConsumerWaves>
struct Ring {
  Barrier filled[kSlots], emptied[kSlots];

  KD_DEVICE void init() {
    KD_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(kWriters);
      emptied[slot].init(kReaderWaves * (kEachLane ? kWaveSize : 1));
    }
  }
  // For the producer. Gives the barrier at which to announce the contents.
  KD_DEVICE Barrier& await_empty(u32 n) {
    emptied[n % kSlots].wait(~(n / kSlots) & 1);
    return filled[n % kSlots];
  }
  // For whole waves of readers.
  KD_DEVICE void await_filled(u32 n) { filled[n % kSlots].wait(n / kSlots & 1); }
  KD_DEVICE void release(u32 n) {
    if (kEachLane || elect_lane()) emptied[n % kSlots].arrive();
  }
};

// Tiles of keys go from the last to the first, and are counted from the last visible key. So no tile reaches
// beyond the sequence, where a cache may hold NaN, and before its start the copy engine reads zeros.
struct Job {
  Work work;
  int first_key;  // Of the first tile to be taken.
  int tiles;      // 0 after the last job.
};

// See hopper_staging.h. A buffer has 8 strips of 8 rows.
constexpr int kMovers = 3;
using Strips = Element[8][8][kBlockN + 8];

template <int kBuffers>
struct Staging {
  static constexpr int kSlots = kBuffers;
  alignas(128) Strips buffers[kSlots];
  int first_keys[kSlots];
  Ring<kSlots, true, 1, kMovers> ring;
};
template <>
struct Staging<0> {};

struct Shared {
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  Staging<kStagingBuffers> staging;
  Job jobs[kQueryStages];  // They travel with the queries.
  int tickets[2];          // From the producer's wave that draws them to the others.
  Ring<kQueryStages, true> query_ring;
  Ring<kStages, false, kProducerWaves> key_ring;
  Ring<kStages, false, kStagedV ? kMovers * kWaveSize : kProducerWaves> value_ring;
  bool doubts[kConsumerWaves];  // The consumers have no register for it.
};
static_assert(sizeof(Shared) == kSharedBytes - kUnusedSharedBytes);

}  // namespace kd::fmha
