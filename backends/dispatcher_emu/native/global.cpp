// What a sanitized launch remembers of global memory, and of the clusters that have ended.
#include <sys/mman.h>

#include "sanitizer.h"

namespace emu {
namespace {

constexpr size_t kPlanesBytes = 3 * kChunkBytes * sizeof(Access);

// Few of its pages are touched, so huge ones would waste memory.
void* sparse_memory(Machine& m, size_t bytes) {
  char* memory = reserve(bytes, PROT_READ | PROT_WRITE);
  if (!memory) fail(m, "out of memory for the sanitizer");
#ifdef MADV_NOHUGEPAGE
  madvise(memory, bytes, MADV_NOHUGEPAGE);
#endif
  return memory;
}

void refine(Chunk& chunk, int cell_log2) {
  for (int plane = 0; plane < 3; ++plane) {
    if (!(chunk.used_planes >> plane & 1)) continue;
    Access* cells = chunk.planes + plane * kChunkBytes;
    for (int i = kChunkBytes >> cell_log2; i--;) cells[i] = cells[i >> (chunk.cell_log2 - cell_log2)];
  }
  chunk.cell_log2 = cell_log2;
}

// Every cluster makes the clock tick, so no more of them can run than it counts.
size_t cluster_count(const Machine& m) {
  const size_t count = size_t(m.job.grid[0] / m.job.cluster) * m.job.grid[1] * m.job.grid[2];
  return count < UINT32_MAX ? count : UINT32_MAX;
}

size_t cluster_at(const Machine& m, uint32_t time) {
  const History& history = m.sanitizer->history;
  size_t first = 0;
  for (size_t end = history.clusters; end - first > 1;) {
    const size_t middle = (first + end) / 2;
    (history.starts[middle] <= time ? first : end) = middle;
  }
  return first;
}

}  // namespace

Chunk& chunk_at(Machine& m, uintptr_t address, int cell_log2) {
  Sanitizer& s = *m.sanitizer;
  const uintptr_t number = address / kChunkBytes;
  // Neighbours take neighbouring slots, so a collision steps far away.
  for (uintptr_t slot = number;; slot += kMaxChunks / 8 * 5 + 1) {
    Chunk& chunk = s.chunks[slot % kMaxChunks];
    if (!chunk.planes) {
      if (++s.history.chunk_count == kMaxChunks) {
        fail(m, "the sanitizer follows %zu GiB of global memory at most", kMaxChunks * kChunkBytes >> 30);
      }
      chunk = {number, static_cast<Access*>(sparse_memory(m, kPlanesBytes)), s.history.last_chunk, cell_log2};
      s.history.last_chunk = &chunk;
    }
    if (chunk.number != number) continue;
    if (cell_log2 < chunk.cell_log2) refine(chunk, cell_log2);
    return chunk;
  }
}

void note_cluster(Machine& m) {
  History& history = m.sanitizer->history;
  history.starts[history.clusters++] = m.sanitizer->cluster_start;
}

bool begin_history(Machine& m) {
  History& history = m.sanitizer->history;
  history.starts_bytes = cluster_count(m) * sizeof(uint32_t);
  history.starts = reinterpret_cast<uint32_t*>(reserve(history.starts_bytes, PROT_READ | PROT_WRITE));
  return history.starts;
}

void drop_history(Sanitizer& s) {
  History& history = s.history;
  for (Chunk* chunk = history.last_chunk; chunk; chunk = chunk->previous) {
    munmap(chunk->planes, kPlanesBytes);
    chunk->planes = nullptr;
  }
  if (history.starts) munmap(history.starts, history.starts_bytes);
  if (history.published) munmap(history.published, history.published_bytes);
  history = {};
}

uint32_t* published_times(Machine& m) {
  History& history = m.sanitizer->history;
  if (!history.published) {
    history.published_bytes = history.starts_bytes * m.lane_count;
    history.published = static_cast<uint32_t*>(sparse_memory(m, history.published_bytes));
  }
  return history.published + (history.clusters - 1) * m.lane_count;
}

bool was_published(const Machine& m, Access access) {
  const uint32_t* published = m.sanitizer->history.published;
  return published && access.time < published[cluster_at(m, access.time) * m.lane_count + access.lane];
}

void find_block(const Machine& m, Access access, int32_t* block) {
  size_t number = cluster_at(m, access.time) * m.job.cluster + access.lane / m.block_lanes;
  for (int axis = 0; axis < 3; number /= m.job.grid[axis++]) block[axis] = number % m.job.grid[axis];
}

}  // namespace emu
