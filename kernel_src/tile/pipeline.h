// A loop whose tiles arrive in shared memory steps ahead of their use: by TMA where wgmma can multiply them,
// else by the threads' own copies. The kernel's constant kSharedBytes says how much it may take.
#pragma once

#include "tile/copy.h"
#if KD_HAS_WGMMA
#include "tile/warpgroup.h"
#endif

namespace kd {

constexpr int kBox = 64;  // Each side of a box of an InputMatrix's map.

template <class T, int kHeight, int kWidth>
struct InputTile : GlobalTile<EvenRows<const T>, kWidth, false> {
  static_assert(kHeight % 16 == 0 && kWidth % 16 == 0, "a tile's sides are multiples of 16");
  static constexpr int kRows = kHeight;

  const TensorMap* map;
  int first_row, first_column;
};

// Its rows are contiguous, and start on multiples of 16 bytes. Only Hopper reads the map.
template <class T>
struct InputMatrix {
  const T* data;
  int rows, columns;
  i64 stride;
  const TensorMap* map;

  KD_DEVICE InputMatrix(const T* data, int rows, int columns, i64 stride, const TensorMap* map)
      : data(data), rows(rows), columns(columns), stride(stride), map(map) {}

  // Tile number i down and j across. What lies outside the matrix is zero.
  template <int kRows, int kColumns>
  KD_DEVICE InputTile<T, kRows, kColumns> tile(int i, int j) const {
    const int row = i * kRows, column = j * kColumns, height = i < 0 || j < 0 ? 0 : rows - row;
    const EvenRows<const T> first = {data + row * stride + column, stride};
    return {global_tile<kColumns>(first, height, columns - column, 1, true), map, row, column};
  }
};

template <int kStages, class Body, class... Tiles, class... Sources>
KD_DEVICE void run_steps(int steps, Body body, CopyStream<Tiles, Sources>... streams) {
  static_assert(kHasAsyncCopy || kStages == 2, "registers hold only one step's tiles");
  const auto start = [&](int step) {
    if (step < steps) (streams.start(step, u32(step) % kStages), ...);
    commit_copies();
  };
  KD_NO_UNROLL
  for (int step = 0; step < kStages - 1; ++step) start(step);
  for (int step = 0; step < steps; ++step) {
    (streams.finish(u32(step) % kStages), ...);
    wait_copies<kStages - 2>(), sync_block();  // After that the last step's buffers are free too.
    start(step + kStages - 1);
    body(step, view(streams.buffers[u32(step) % kStages])...);
  }
}

template <class Tile, class Source>
struct TmaStream {
  Tile* buffers;
  Source source;
};

#if KD_HAS_WGMMA
template <int kStages, class Body, class... Tiles, class... Sources>
KD_DEVICE void run_steps(int steps, Body body, TmaStream<Tiles, Sources>... streams) {
  constexpr int kBytes = (sizeof(Tiles) + ...);
  auto& ring = *reinterpret_cast<Ring<kStages, kThreads / kWaveSize>*>(shared_memory() + kStages * kBytes);
  const bool leads = uniform(wave_id()) == 0;
  if (leads && elect_lane()) ring.init(), publish_barriers();
  finish_shared_accesses(), sync_block();
  const auto load = [](auto& to, const auto& from, Barrier& full) {
    KD_UNROLL
    for (int row = 0; row < to.kRows; row += kBox)
      to.load_boxes(*from.map, {0, 0, from.first_row + row, from.first_column}, full, row);
  };
  const auto start = [&](int step) {
    if (leads && step < steps && elect_lane()) {
      Barrier& full = ring.await_empty(step);
      full.arrive_and_expect(kBytes);
      (load(streams.buffers[u32(step) % kStages], streams.source(step), full), ...);
    }
    sync_wave();
  };
  KD_NO_UNROLL
  for (int step = 0; step < kStages - 1; ++step) start(step);
  for (int step = 0; step < steps; ++step) {
    start(step + kStages - 1);
    ring.await_full(step);
    body(step, rows_of<decltype(streams.source(0))::kRows>(streams.buffers[u32(step) % kStages], 0)...);
    ring.release(step);
  }
}
#endif

// The buffer of a step's InputTile. TMA fills whole boxes.
template <bool kByTma, class From, class T = typename From::Element>
using Buffer =
    Either<kByTma, SharedTile<T, (From::kRows + kBox - 1) / kBox * kBox, From::kColumns, Swizzled<>>,
           SharedTile<T, From::kRows, From::kColumns>>;

// By the whole block: calls body(step, tiles...) for each step, with the InputTile of each source(step).
template <class Body, class... Sources>
KD_DEVICE void pipeline(int steps, Body body, Sources... sources) {
  constexpr bool kHalves = (kHasMatrixInstruction<typename decltype(sources(0))::Element> && ...);
  constexpr bool kByTma = KD_HAS_WGMMA && kHalves;
  constexpr int kBarrierBytes = kByTma ? 128 : 0,
                kBytes = (sizeof(Buffer<kByTma, decltype(sources(0))>) + ...);
  constexpr int kStages = min((kSharedBytes - kBarrierBytes) / kBytes, kHasAsyncCopy ? 6 : 2);
  static_assert(kStages >= 2, "the tiles of two steps do not fit in shared memory: make them smaller");
  char* end = shared_memory();
  const auto stream = [&](auto source) {
    using Tile = Buffer<kByTma, decltype(source(0))>;
    using Stream = Either<kByTma, TmaStream<Tile, decltype(source)>, CopyStream<Tile, decltype(source)>>;
    end += kStages * sizeof(Tile);
    return Stream{reinterpret_cast<Tile*>(end) - kStages, source};
  };
  run_steps<max(kStages, 2)>(steps, body, stream(sources)...);
  sync_block();  // The memory is free again.
}

}  // namespace kd
