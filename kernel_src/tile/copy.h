// The block's threads bring a GlobalTile into a padded SharedTile, 16 bytes (a chunk) at a time. A tile
// of f16 or bf16 may come from fp8.
#pragma once

#include "arch/fp8.h"
#include "arch/hints.h"
#include "arch/lds_amd.h"
#include "tile/global.h"
#include "tile/shared.h"

namespace kd {

// Between `start` and `finish` the tile is under way: by asynchronous copies or direct loads, else in
// registers.
template <class Tile, class Source>
class TileCopy {
  using T = typename Tile::Element;
  using From = typename Source::Element;

 public:
  static constexpr bool kWidens = !kSame<From, T>;

  // If not, `start` writes the tile at once.
  static KD_DEVICE bool is_whole(const Source& source) {
    if constexpr (kInOrder) {
      if (u64(source.row.stride) > (1u << 31) / sizeof(T) / kRows) return false;  // Offsets have 32 bits.
    }
    return Source::kColumns % kChunk == 0 && source.aligned && (kLookUp || source.rows >= kRows) &&
           source.columns == Source::kColumns;
  }

  KD_DEVICE void start(Tile& tile, const Source& source) {
    whole_ = is_whole(source);
    if (!whole_) return copy_ragged(tile, source);
    if constexpr (kInOrder) return load_in_order(tile, source);
    // Rows that must be looked up are so all at once, and the last stands in for those that do not exist.
    const From* rows[kRowPasses];
    KD_UNROLL
    for (int pass = 0; pass < kRowPasses; ++pass) {
      rows[pass] =
          source.row(kLookUp ? min(own_row() + row_step(pass), source.rows - 1) : own_row()) + own_column();
      if constexpr (!kLookUp) rows[pass] += row_step(pass) * source.row.stride;
    }
    for_each_chunk<1>(tile, [&](int pass, int i, T* to) {
      const bool real = Source::kColumns == kColumns || own_column() + i * kColumnStep < Source::kColumns;
      const bool exists = real && (!kLookUp || own_row() + row_step(pass) < source.rows);
      if constexpr (kDirect) {
        copy_async<Source::kReadOnce>(to, rows[pass] + (real ? i * kColumnStep : -own_column()),
                                      exists ? 16 : 0);
      } else {
        held_[pass][i] = {};
        if (exists) held_[pass][i] = load<Words>(rows[pass] + i * kColumnStep);
      }
    });
  }

  // It may be called with no tile under way.
  KD_DEVICE void finish(Tile& tile) {
    if constexpr (kInOrder) return amd::await_direct_loads();
    if (kDirect || !whole_) return;
    whole_ = false;
    for_each_chunk<kRun>(tile, [&](int pass, int i, T* to) {
      if constexpr (kTranspose) {
        KD_UNROLL
        for (int e = 0; e < kChunk; ++e) {
          const auto pair = [&](int r) {
            const u32 a = word_of(held_[pass + r][i], e / 2), b = word_of(held_[pass + r + 1][i], e / 2);
            return e % 2 ? join_halves<1>(a, b) : join_halves<0>(a, b);
          };
          store(to + e * Tile::kStride, Vec<u32, 2>{{pair(0), pair(2)}});
        }
      } else {
        store_chunk(to, held_[pass][i]);
      }
    });
  }

 private:
  using Words = Vec<u32, 4>;  // As elements a chunk would be unpacked at once, which waits for the load.
  static constexpr int kRows = Tile::kRows, kColumns = Tile::kColumns;
  static constexpr int kChunk = 16 / sizeof(From), kChunks = kColumns / kChunk;
  static constexpr bool kAlignedRows = Tile::kStride * sizeof(T) % 16 == 0;
  // Looking rows up also keeps a short tile of fp8 off the ragged path, which would wait for each chunk.
  static constexpr bool kLookUp = kWidens || !kSame<decltype(Source::row), EvenRows<const T>>;
  // It would take 64 of each thread's registers, so it is written at once where no copy is asynchronous.
  static constexpr bool kTooLarge = kAlignedRows && sizeof(Tile) >= 256 * kThreads;
  static constexpr bool kTranspose = Tile::kColumnMajor;
  static constexpr bool kDirect = (kHasAsyncCopy || kTooLarge) && !kTranspose && !kWidens;
  // Direct loads cannot write zeros.
  static constexpr bool kInOrder = amd::kHasDirectLoads && !kTranspose && !kLookUp && kAlignedRows &&
                                   Source::kColumns == kColumns && Tile::kStride <= kThreads * kChunk;
  // To transpose, a thread takes a run of rows, which it stores together, and neighbouring threads take
  // neighbouring runs, which lie in different banks. Otherwise neighbours share a cache line, or two where
  // memory sets the pace.
  static constexpr int kRun = kTranspose ? 4 : 1;
  static constexpr int kSharers = kDirect && Source::kReadOnce && !kLookUp ? 16 : 8;
  static constexpr int kMaxLanes = kWidens ? 4 : kSharers;  // Widened, four chunks span the banks.
  static constexpr int kLanesPerRow =
      kTranspose ? kThreads / (kRows / kRun) : min(kChunks & -kChunks, kMaxLanes);
  static constexpr int kLanesPerColumn = kThreads / kLanesPerRow, kRowsAtOnce = kLanesPerColumn * kRun;
  static constexpr int kRowPasses = ceil_div(kRows, kRowsAtOnce) * kRun;
  static constexpr int kColumnPasses = ceil_div(kChunks, kLanesPerRow), kColumnStep = kLanesPerRow * kChunk;
  static_assert(!kTranspose || (sizeof(T) == 2 && kRowsAtOnce == kRows),
                "a column-major tile takes 16-bit elements, and rows that divide four times the threads");

  static KD_DEVICE constexpr int row_step(int pass) { return pass / kRun * kRowsAtOnce + pass % kRun; }
  static KD_DEVICE int own_row() {
    const u32 thread = thread_id();
    u32 row = kTranspose ? thread % kLanesPerColumn : thread / kLanesPerRow;
    // Sixteen lanes store half chunks together. Rows 0, 1, 8 and 9 lie in different banks; 0 to 3 would not.
    if (!kTranspose && kLanesPerRow == 4 && !kAlignedRows && !kWidens)
      row ^= ((row >> 1 ^ row >> 3) & 1) * 0b1010;
    return row * kRun;
  }
  static KD_DEVICE int own_column() {
    return (kTranspose ? u32(thread_id()) / kLanesPerColumn : u32(thread_id()) % kLanesPerRow) * kChunk;
  }

  // Calls visit(pass over the rows, pass over the columns, place in the tile) for this thread's chunks.
  template <int kPassStep, class Visit>
  static KD_DEVICE void for_each_chunk(Tile& tile, Visit visit) {
    if (kLanesPerRow > kChunks && own_column() >= kColumns) return;
    KD_UNROLL
    for (int pass = 0; pass < kRowPasses; pass += kPassStep) {
      if (kRows % kRowsAtOnce && own_row() + row_step(pass) >= kRows) continue;
      KD_UNROLL
      for (int i = 0; i < kColumnPasses; ++i) {
        if (kChunks > kLanesPerRow && kChunks % kLanesPerRow && own_column() + i * kColumnStep >= kColumns)
          continue;
        visit(pass, i, tile.at(own_row(), own_column()) + Tile::offset(row_step(pass), i * kColumnStep));
      }
    }
  }

  // A wave's direct load fills consecutive chunks, so the lanes that stand for the padding sit out.
  KD_DEVICE void load_in_order(Tile& tile, const Source& source) const {
    constexpr int kPitch = Tile::kStride / kChunk, kAtOnce = kThreads / kPitch;
    const u32 row = u32(thread_id()) / kPitch, column = u32(thread_id()) % kPitch * kChunk;
    if (row >= kAtOnce || column >= kColumns) return;
    const u32 offset = (row * u32(source.row.stride) + column) * sizeof(T);
    const u32 step = per_wave(kAtOnce * sizeof(T) * source.row.stride);
    T* own = tile.values + wave_ * kWaveSize * kChunk;
    KD_UNROLL
    for (int first = 0; first < kRows; first += kAtOnce) {
      if (first + kAtOnce <= kRows || first + row < kRows)
        amd::load_direct(own, Tile::offset(first, 0) * sizeof(T), source.row.first,
                         offset + first / kAtOnce * step);
    }
  }

  // Word number i of a chunk, as the tile has it.
  static KD_DEVICE u32 word_of(const Words& chunk, int i) {
    if constexpr (kWidens) {
      return widen4<T>(chunk[i / 2])[i % 2];
    } else {
      return chunk[i];
    }
  }

  static KD_DEVICE void store_chunk(T* to, const Words& chunk) {
    constexpr int kAtOnce = kAlignedRows ? 4 : 2;
    KD_UNROLL
    for (int first = 0; first < kChunk * int(sizeof(T)) / 4; first += kAtOnce) {
      Vec<u32, kAtOnce> words;
      KD_UNROLL
      for (int i = 0; i < kAtOnce; ++i) words[i] = word_of(chunk, first + i);
      store(to + first * 4 / sizeof(T), words);
    }
  }

  // Tiles at an edge, and views that allow no wide loads. The hints keep its addresses out of a main loop.
  static KD_DEVICE void copy_ragged(Tile& tile, const Source& source) {
    KD_NO_UNROLL
    for (u32 index = pinned(per_lane(thread_id())); index < kRows * kChunks; index += kThreads) {
      const int row = index / kChunks, column = index % kChunks * kChunk;
      const int count = row < source.rows ? source.columns - column : 0;
      Vec<From, kChunk> chunk = {};
      if (count > 0) {
        const i64 step = per_lane_wide(source.column_stride);
        const From* from = source.row(row) + column * step;
        if (source.aligned && count >= kChunk) {
          if constexpr (kDirect) {
            copy_async<Source::kReadOnce>(tile.at(row, column), from);
            continue;
          }
          chunk = load<decltype(chunk)>(from);
        } else {
          KD_UNROLL
          for (int e = 0; e < kChunk; ++e, from += step) {
            if (e < count) chunk[e] = *from;
          }
        }
      }
      if constexpr (kTranspose) {
        KD_UNROLL
        for (int e = 0; e < kChunk; ++e)
          *tile.at(row, column + e) = T{u16(word_of(bit_cast<Words>(chunk), e / 2) >> e % 2 * 16)};
      } else {
        store_chunk(tile.at(row, column), bit_cast<Words>(chunk));
      }
    }
    schedule_fence();  // Else hiprtc may merge the last store with one to `held_`, which puts that in memory.
  }

  // Left undefined, they would keep their registers all around a loop that makes a new copy each time.
  Words held_[kDirect ? 1 : kRowPasses][kDirect ? 1 : kColumnPasses] = {};
  bool whole_ = false;
  u32 wave_ = kInOrder ? uniform(wave_id()) : 0;
};

// The buffers through which a pipeline brings the GlobalTiles that source(step) gives.
template <class Tile, class Source>
struct CopyStream {
  Tile* buffers;
  Source source;
  TileCopy<Tile, decltype(source(0))> copy;

  KD_DEVICE CopyStream(Tile* buffers, Source source) : buffers(buffers), source(source) {}
  KD_DEVICE void start(int step, int stage) { copy.start(buffers[stage], source(step)); }
  KD_DEVICE void finish(int stage) { copy.finish(buffers[stage]); }
};

// The tile is there after `commit_copies`, `wait_copies` and `sync_block`.
template <class T, int kRows, int kColumns, class Layout, class Source>
KD_DEVICE void load_async(SharedTile<T, kRows, kColumns, Layout>& tile, const Source& source) {
  TileCopy<SharedTile<T, kRows, kColumns, Layout>, Source> copy;
  copy.start(tile, source);
  copy.finish(tile);
}

}  // namespace kd
