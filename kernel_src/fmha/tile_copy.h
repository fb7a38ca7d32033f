// Brings a tile from global into shared memory, for any strides. What lies outside the tensor becomes zero.
//
// A source has row(r), the address of a row; `rows` and `columns`, how many of them exist; `column_stride`;
// and `aligned`, whether its rows can be read 16 bytes at a time. With kEvenRows its rows are `row_stride`
// apart.
#pragma once

#include "arch/hints.h"
#include "arch/quantized.h"
#include "fmha/work.h"

namespace kd::fmha {

constexpr int kChunk = 8;  // The elements in 16 bytes.
using Chunk = Vec<Element, kChunk>;
// A chunk that is under way. As elements it would be unpacked at once, which waits for the load.
using Words = Vec<u32, kChunk / 2>;

// The tile is kRows by kColumns in the source, of which kRealColumns can exist. In shared memory its rows
// are padded, and with kTranspose they are the source's columns.
//
// Between `start` and `finish` the tile is under way: by asynchronous copies, else in registers.
template <int kRows, int kColumns, int kRealColumns, bool kTranspose = false>
class TileCopy {
 public:
  static constexpr int kStride = (kTranspose ? kRows : kColumns) + Unit::kPadding;
  static constexpr int kElements = (kTranspose ? kColumns : kRows) * kStride;

  template <class Source>
  KD_DEVICE void start(const Source& source, Element* tile) {
    // Rows that must be looked up are so all at once, and the last stands in for those that do not exist.
    constexpr bool kLookUp = !Source::kEvenRows;
    whole_ = kRealColumns % kChunk == 0 && source.aligned && (kLookUp || source.rows >= kRows) &&
             source.columns >= kRealColumns;
    if (!whole_) return copy_ragged(source, tile);
    const Element* rows[kRowPasses];
    KD_UNROLL
    for (int pass = 0; pass < kRowPasses; ++pass) {
      rows[pass] = kLookUp ? source.row(min(own_row(pass), source.rows - 1))
                           : source.row(own_row(0)) + row_step(pass) * source.row_stride;
    }
    KD_UNROLL
    for (int pass = 0; pass < kRowPasses; ++pass) {
      const int row = own_row(pass);
      if (kRows % kRowsAtOnce && row >= kRows) continue;
      const Element* from = rows[pass];
      KD_UNROLL
      for (int i = 0; i < kColumnPasses; ++i) {
        const int column = own_column(i);
        if (kChunks % kLanesPerRow && column >= kColumns) continue;
        const bool real = kRealColumns == kColumns || column < kRealColumns;
        const bool exists = real && (!kLookUp || row < source.rows);
        if constexpr (kDirect) {
          copy_async<kCanSplit>(tile + row * kStride + column, from + (real ? column : 0),
                                exists ? sizeof(Chunk) : 0);
        } else {
          held_[pass][i] = {};
          if (exists) held_[pass][i] = load<Words>(from + column);
        }
      }
    }
  }

  // Only as far as the L2 cache. It may come before `await_previous_launch`.
  template <class Source>
  static KD_DEVICE void prefetch(const Source& source) {
    const int bytes = min(source.columns, kRealColumns) / kChunk * sizeof(Chunk);
    if (!source.aligned || bytes == 0) return;

    for (int row = thread_id(); row < min(source.rows, kRows); row += kThreads)
      prefetch_range(source.row(row, true), bytes);
  }

  // Does nothing unless a tile is under way.
  KD_DEVICE void finish(Element* tile) {
    if (kDirect || !whole_) return;
    whole_ = false;
    KD_UNROLL
    for (int pass = 0; pass < kRowPasses; pass += kRun) {
      KD_UNROLL
      for (int i = 0; i < kColumnPasses; ++i) {
        const int row = own_row(pass), column = own_column(i);
        if ((kRows % kRowsAtOnce && row >= kRows) || (kChunks % kLanesPerRow && column >= kColumns)) continue;
        if constexpr (kTranspose) {
          KD_UNROLL
          for (int e = 0; e < kChunk; ++e) {
            const auto pair = [&](int r) {
              const u32 a = held_[pass + r][i][e / 2], b = held_[pass + r + 1][i][e / 2];
              return e % 2 ? join_halves<1>(a, b) : join_halves<0>(a, b);
            };
            store(tile + (column + e) * kStride + row, Vec<u32, 2>{{pair(0), pair(2)}});
          }
        } else {
          store_chunk(tile + row * kStride + column, held_[pass][i]);
        }
      }
    }
  }

 private:
  static constexpr bool kDirect = kHasAsyncCopy && !kTranspose;
  static constexpr int kChunks = kColumns / kChunk;
  // To transpose, a thread takes a run of rows, which it stores together, and neighbouring threads take
  // neighbouring runs, which lie in different banks. Otherwise neighbours share a cache line, or two where
  // memory sets the pace.
  static constexpr int kRun = kTranspose ? 4 : 1;
  static constexpr int kLanesPerRow = kTranspose
                                          ? kThreads / (kRows / kRun)
                                          : min(kChunks & -kChunks, kDirect && kCanSplit && !kPaged ? 16 : 8);
  static constexpr int kLanesPerColumn = kThreads / kLanesPerRow, kRowsAtOnce = kLanesPerColumn * kRun;
  static constexpr int kRowPasses = (kRows + kRowsAtOnce - 1) / kRowsAtOnce * kRun;
  static constexpr int kColumnPasses = (kChunks + kLanesPerRow - 1) / kLanesPerRow;
  static_assert(kThreads % kLanesPerRow == 0 && (!kTranspose || kRowsAtOnce == kRows));

  static KD_DEVICE constexpr int row_step(int pass) { return pass / kRun * kRowsAtOnce + pass % kRun; }
  static KD_DEVICE int own_row(int pass) {
    const u32 thread = thread_id();
    u32 row = kTranspose ? thread % kLanesPerColumn : thread / kLanesPerRow;
    // Sixteen lanes store half chunks together. Rows 0, 1, 8 and 9 lie in different banks; 0 to 3 would not.
    if (!kTranspose && kLanesPerRow == 4 && kStride % kChunk) row ^= ((row >> 1 ^ row >> 3) & 1) * 0b1010;
    return row * kRun + row_step(pass);
  }
  static KD_DEVICE int own_column(int pass) {
    const u32 thread = thread_id();
    return ((kTranspose ? thread / kLanesPerColumn : thread % kLanesPerRow) + pass * kLanesPerRow) * kChunk;
  }

  static KD_DEVICE void store_chunk(Element* to, const Words& chunk) {
    if constexpr (kStride % kChunk == 0) {
      store(to, chunk);
    } else {
      store(to, Vec<u32, 2>{{chunk[0], chunk[1]}});
      store(to + kChunk / 2, Vec<u32, 2>{{chunk[2], chunk[3]}});
    }
  }

  // The last tile of a sequence, and views that allow no wide loads.
  template <class Source>
  static KD_DEVICE void copy_ragged(const Source& source, Element* tile) {
    KD_NO_UNROLL
    for (u32 index = per_lane(thread_id()); index < kRows * kChunks; index += kThreads) {
      const int row = index / kChunks, column = index % kChunks * kChunk;
      const int count = row < source.rows ? min(source.columns, kRealColumns) - column : 0;
      Chunk chunk = {};
      if (count > 0) {
        const Element* from = source.row(row) + column * source.column_stride;
        if (source.aligned && count >= kChunk) {
          if constexpr (kDirect) {
            copy_async<kCanSplit>(tile + row * kStride + column, from);
            continue;
          }
          chunk = load<Chunk>(from);
        } else {
          KD_UNROLL
          for (int e = 0; e < kChunk; ++e, from += source.column_stride) {
            if (e < count) chunk[e] = *from;
          }
        }
      }
      if constexpr (kTranspose) {
        KD_UNROLL
        for (int e = 0; e < kChunk; ++e) tile[(column + e) * kStride + row] = chunk[e];
      } else {
        store_chunk(tile + row * kStride + column, bit_cast<Words>(chunk));
      }
    }
    schedule_fence();  // Else hiprtc may merge the last store with one to `held_`, which puts that in memory.
  }

  Words held_[kDirect ? 1 : kRowPasses][kDirect ? 1 : kColumnPasses];
  bool whole_ = false;
};

}  // namespace kd::fmha
