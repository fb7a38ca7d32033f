// Brings a tile of column-major V into shared memory where its rows do not start on multiples of 16 bytes,
// as with seven in eight lengths.
//
// Each row is copied asynchronously from the multiple before it, one chunk longer, for which its padding has
// room. Once it has landed, one thread moves it to the front. Rows stay with the wave that copied them.
#pragma once

#include "fmha/sources.h"
#include "fmha/tile_copy.h"

namespace kd::fmha {

template <int kRows, int kColumns, int kStride>
class SkewedCopy {
 public:
  // What is read before and after the tile must be keys too. So the first and the last tile do not qualify.
  template <class Source>
  static KD_DEVICE bool serves(const Source& source, int first_key) {
    return source.column_stride == 1 && first_key >= kChunk && source.columns >= kColumns + kChunk;
  }

  static KD_DEVICE void start(const StridedSource& source, Element* tile) {
    const u32 thread = own_thread();
    KD_NO_UNROLL
    for (u32 piece = thread % kWaveSize; piece < kWaveRows * (kChunks + 1); piece += kWaveSize) {
      const int row = thread / kWaveSize * kWaveRows + piece / (kChunks + 1),
                column = piece % (kChunks + 1) * kChunk;
      const bool exists = row < source.rows;
      const Element* from = source.row(exists ? row : 0);
      copy_async(tile + row * kStride + column, from - skew(from) + column, exists ? sizeof(Chunk) : 0);
    }
  }

  // After the wait for the copies, and before the block's barrier.
  static KD_DEVICE void straighten(const StridedSource& source, Element* tile) {
    sync_wave();
    const u32 thread = own_thread();
    KD_NO_UNROLL
    for (int own = thread % kWaveSize; own < kWaveRows; own += kWaveSize) {
      const int row = thread / kWaveSize * kWaveRows + own;
      const int by = skew(source.row(row < source.rows ? row : 0));
      Element* place = tile + row * kStride;
      Words chunk = load<Words>(place);
      KD_NO_UNROLL
      for (int i = 0; i < kChunks; ++i, place += kChunk) {
        const Words next = load<Words>(place + kChunk);
        store(place, chunk_between(chunk, next, by));
        chunk = next;
      }
    }
  }

 private:
  static constexpr int kChunks = kColumns / kChunk, kWaveRows = kRows / (kThreads / kWaveSize);

  // Else what follows from it is hoisted out of the main loop, which has no registers to spare.
  static KD_DEVICE u32 own_thread() { return pinned(thread_id()); }

  static KD_DEVICE int skew(const Element* address) {
    return reinterpret_cast<u64>(address) / sizeof(Element) % kChunk;
  }

  // The chunk that starts `elements` into the two. No index depends on that, so all stays in registers.
  static KD_DEVICE Words chunk_between(const Words& low, const Words& high, int elements) {
    u32 words[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    KD_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = elements & 4 ? words[i + 2] : words[i];
    KD_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = elements & 2 ? words[i + 1] : words[i];
    Words chunk;
    KD_UNROLL
    for (int i = 0; i < 4; ++i) chunk[i] = word_between(words[i], words[i + 1], elements % 2 * 16);
    return chunk;
  }
};

}  // namespace kd::fmha
