// Hopper's tiles: TMA loads them, barriers guard them, and a warpgroup multiplies them with wgmma.
#pragma once

#include "arch/pipeline.h"
#include "arch/warpgroup_matrix.h"
#include "tile/product.h"

namespace kd {

// A place in a TensorMap of four axes.
struct Coordinates {
  int outer, inner, row, column;
};

// As TMA leaves it: in panels of kPanel columns, each with all the rows. A box of the map is one panel wide.
template <class T, int kHeight, int kWidth, int kPanel>
struct alignas(1024) SharedTile<T, kHeight, kWidth, Swizzled<kPanel>> {
  static_assert(kHasMatrixInstruction<T> || kSame<T, fp8>, "a swizzled tile holds f16, bf16 or fp8");
  using Element = T;
  static constexpr int kRows = kHeight, kColumns = kWidth, kPanels = ceil_div(kColumns, kPanel);
  static constexpr int kPanelColumns = kPanel;
  static constexpr int kRowBytes = kPanel * sizeof(T), kPanelBytes = kRows * kRowBytes;
  static constexpr bool kSwizzled = true;

  char bytes[kPanels * kPanelBytes];

  // In bytes, before the swizzle.
  static KD_DEVICE constexpr u32 offset(u32 row, u32 column) {
    return column / kPanel * kPanelBytes + row * kRowBytes + column % kPanel * u32(sizeof(T));
  }

  // By one thread: a box into each panel, from the tile's row `to_row` on. `barrier` counts their bytes.
  template <bool kReadOnce = false>
  KD_DEVICE void load_boxes(const TensorMap& map, Coordinates at, Barrier& barrier, int to_row) {
    KD_UNROLL
    for (int column = 0; column < kColumns; column += kPanel) {
      copy_box<kReadOnce>(bytes + offset(0, column) + to_row * kRowBytes, map, barrier, at.outer, at.inner,
                          at.row, at.column + column);
    }
  }
  // The whole tile, as one arrival at `barrier`.
  template <bool kReadOnce = false>
  KD_DEVICE void load(const TensorMap& map, Coordinates at, Barrier& barrier) {
    barrier.arrive_and_expect(sizeof(bytes));
    load_boxes<kReadOnce>(map, at, barrier, 0);
  }
  // Only as far as the L2 cache.
  static KD_DEVICE void prefetch(const TensorMap& map, Coordinates at) {
    KD_UNROLL
    for (int i = 0; i < kPanels; ++i) prefetch_box(map, at.outer, at.inner, at.row, at.column + i * kPanel);
  }
};

// By a wave: its 16 rows from `first_row` on. After that TMA may overwrite them.
template <class T, int kRows, int kColumns>
KD_DEVICE void load(RegisterTile<T, 16, kColumns>& to, const SharedTile<T, kRows, kColumns, Swizzled<>>& from,
                    int first_row) {
  const int row = first_row + lane_id() % 16;
  KD_UNROLL
  for (int k = 0; k < kColumns / 16; ++k) {
    const int chunk = (k % 4 * 2 + lane_id() / 16) ^ row % 8;
    to.fragments[0][k] = load_matrices<false>(from.bytes + from.offset(row, k / 4 * 64) + chunk * 16);
  }
  finish_shared_accesses();
}

// By a wave: the opposite. `first_column` is a multiple of kCount.
template <class T, int kRows, int kColumns, int kCount>
KD_DEVICE void store(SharedTile<T, kRows, kColumns, Swizzled<>>& to, const RegisterTile<T, 16, kCount>& from,
                     int first_row, int first_column) {
  const int row = first_row + lane_id() % 16;
  const u32 first = to.offset(row, first_column + lane_id() / 16 * 8) ^ row % 8 * 16;
  KD_UNROLL
  for (int k = 0; k < kCount / 16; ++k)
    store_matrices(to.bytes + (first ^ k % 4 * 32) + k / 4 * to.kPanelBytes, from.fragments[0][k]);
}

// Guards kStages buffers that are used in turn; use number `n` is of buffer n % kStages. A wave's products
// end together, so one lane releases their operands; what lanes read themselves, kEachLane releases.
template <int kStages, int kReaderWaves, int kWriters = 1, bool kEachLane = false>
struct Ring {
  Barrier full[kStages], empty[kStages];

  // By one thread, followed by `publish_barriers` and a block barrier.
  KD_DEVICE void init() {
    KD_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(kWriters);
      empty[stage].init(kReaderWaves * (kEachLane ? kWaveSize : 1));
    }
  }
  // For the producer. Gives the barrier at which to announce the contents.
  KD_DEVICE Barrier& await_empty(u32 n) {
    empty[n % kStages].wait(~(n / kStages) & 1);
    return full[n % kStages];
  }
  // For writers that are whole waves.
  KD_DEVICE void announce(u32 n) {
    sync_wave();
    if (elect_lane()) full[n % kStages].arrive();
  }
  // For whole waves of readers.
  KD_DEVICE void await_full(u32 n) { full[n % kStages].wait(n / kStages & 1); }
  KD_DEVICE void release(u32 n) {
    if (kEachLane || elect_lane()) empty[n % kStages].arrive();
  }
};

// Step k of an operand of wgmma, where k runs along the rows of `from`. A wave's A stands for all four.
template <bool kIsB, class From>
KD_DEVICE u64 descriptor_of(const From& from, int k) {
  using Tile = typename From::Tile;
  static_assert(Tile::kSwizzled, "if the right operand is swizzled, the left is too, or is in registers");
  constexpr int kGroup = kIsB ? -1 : -64;
  const u32 first = From::kTransposed ? Tile::offset(from.row, from.column & kGroup)
                                      : Tile::offset(from.row & kGroup, from.column);
  const u32 step = From::kTransposed ? Tile::offset(16 * k, 0) : Tile::offset(0, 16 * k);
  return describe_matrix<Tile::kRowBytes>(shared_address(&from.tile) + first, step,
                                          From::kTransposed ? Tile::kPanelBytes : 16);
}

template <bool kAdd, class Sums, class A, class B>
KD_DEVICE void multiply_step(Sums& sums, const A& a, const B& b, int k) {
  static_assert(Sums::kColumns <= 256, "a warpgroup's sums have at most 256 columns");
  using Instruction = WarpgroupMatrix<Sums::kColumns / 16>;
  using T = typename B::Element;
  const u64 right = descriptor_of<true>(b, k);
  if constexpr (A::kInRegisters) {
    Instruction::template multiply<T, B::kTransposed, kAdd>(sums.fragments[0], a.fragments[0][k], right);
  } else {
    const u64 left = descriptor_of<false>(a, k);
    Instruction::template multiply<T, B::kTransposed, kAdd, A::kTransposed>(sums.fragments[0], left, right);
  }
}

// Starts `multiply_add`, or without kAdd sums = a * b. The four waves have 16 consecutive rows each. Until
// `await_products`, nothing may touch the sums or an `a` in registers.
template <bool kAdd, int kColumns, class A, class B>
KD_DEVICE void start_product(Accumulator<16, kColumns>& sums, A& a, const B& b) {
  check_product(sums, a, view(b));
  pin(sums.fragments[0]);
  if constexpr (A::kInRegisters) pin(a.fragments[0]);
  begin_products();
  multiply_step<kAdd>(sums, a, transposed(b), 0);
  KD_UNROLL
  for (int k = 1; k < B::kRows / 16; ++k) multiply_step<true>(sums, a, transposed(b), k);
  commit_products();
}

// Waits until at most kPending products are under way, which makes `sums` ready.
template <int kPending, class Sums>
KD_DEVICE void await_products(Sums& sums) {
  wait_products<kPending>(sums.fragments[0]);
}

template <class Sums, class A, class B>
KD_DEVICE void multiply_on_warpgroup(Sums& sums, A a, const B& b) {
  start_product<true>(sums, a, b);
  await_products<0>(sums);
}

}  // namespace kd
