// Who touched each byte last, in shared memory and in global memory.
#pragma once

#include <string.h>

#include "sanitizer.h"

namespace emu {

inline bool is_shared(const Machine& m, const void* address) {
  return uintptr_t(address) - uintptr_t(m.first_shared) < kMaxCluster * kSharedPitch;
}

// Calls `visit(shadow, address)`, but only once for neighbours that have the same history.
template <class Visit>
void each_shared_byte(Machine& m, const char* first, int size, Visit visit) {
  Shadow *bytes = m.sanitizer->shadow[rank_of(m, first)] + offset_of(m, first), before;
  for (int i = 0; i < size; ++i) {
    Shadow& byte = bytes[i];
    if (i && !memcmp(&byte, &before, sizeof before)) {
      byte = bytes[i - 1];
      continue;
    }
    before = byte;
    const auto forget_other_blocks = [&](Access& access) {
      if (access.time < m.sanitizer->cluster_start) access = {};
    };
    forget_other_blocks(byte.write);
    for (Access& read : byte.reads) forget_other_blocks(read);
    visit(byte, first + i);
  }
}

// Writes only what changes, so that the pages of the other planes are never needed.
template <class Visit>
void each_global_cell(Machine& m, const char* first, int size, Visit visit) {
  const int cell_log2 = __builtin_ctzll(uintptr_t(first) | size | 16);
  for (const char* address = first; address < first + size;) {
    Chunk& chunk = chunk_at(m, uintptr_t(address), cell_log2);
    Access* cell = chunk.planes + (uintptr_t(address) % kChunkBytes >> chunk.cell_log2);
    Access before[3] = {};
    for (int plane = 0; plane < 3; ++plane) {
      if (chunk.used_planes >> plane & 1) before[plane] = cell[plane * kChunkBytes];
    }
    Shadow shadow = {before[0], {before[1], before[2]}};
    visit(shadow, address);
    const Access after[3] = {shadow.write, shadow.reads[0], shadow.reads[1]};
    for (int plane = 0; plane < 3; ++plane) {
      if (!memcmp(&after[plane], &before[plane], sizeof(Access))) continue;
      cell[plane * kChunkBytes] = after[plane];
      chunk.used_planes |= 1 << plane;
    }
    address += 1 << chunk.cell_log2;
  }
}

template <class Visit>
void each_byte(Machine& m, const char* first, int size, Visit visit) {
  is_shared(m, first) ? each_shared_byte(m, first, size, visit) : each_global_cell(m, first, size, visit);
}

}  // namespace emu
