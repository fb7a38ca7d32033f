// Indices, barriers, lane exchanges and asynchronous copies.
#include <string.h>

#include "matrix.h"
#include "sanitizer.h"

namespace emu {
namespace {

void require_shared(Machine& m, Caller caller, const void* address, Touch touch, const char* what) {
  if (m.sanitizer) {
    check_alignment(m, caller, address, 16);
    check_access(m, caller, address, 16, touch);
  }
  require_in_shared(m, caller, address, 16, 16, what);
}

void require_whole_wave(Machine& m, const Lane* wave, int lanes) {
  for (int i = 0; i < m.job.wave_size; ++i) {
    if (i >= lanes || wave[i].state == State::kReturned) {
      fail(m, "a matrix instruction needs all %d lanes of its wave, but thread %d %s", m.job.wave_size,
           wave->id + i, i >= lanes ? "does not exist" : "has returned");
    }
  }
}

// Lane l receives, of each matrix, elements 2 (l % 4) and the next of row l / 4; transposed, of that column.
void load_matrices(Lane* wave) {
  uint16_t rows[32][8];
  for (int l = 0; l < 32; ++l) memcpy(rows[l], wave[l].inputs[0], 16);
  for (int l = 0; l < 32; ++l) {
    uint32_t* words = static_cast<uint32_t*>(wave[l].output);
    const int major = l / 4, minor = l % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      const auto* tile = rows + 8 * i;
      words[i] = wave[l].selector ? tile[minor][major] | uint32_t(tile[minor + 1][major]) << 16
                                  : tile[major][minor] | uint32_t(tile[major][minor + 1]) << 16;
    }
  }
}

// Sixteen lanes hold 4 x 16 elements, row after row. Lane l of them receives column l.
void transpose_runs_of(Lane* wave) {
  for (int l = 0; l < 64; ++l) {
    for (int row = 0; row < 4; ++row) {
      const Lane& source = wave[l / 16 * 16 + row * 4 + l % 16 / 4];
      memcpy(static_cast<char*>(wave[l].output) + 2 * row,
             static_cast<const char*>(source.inputs[0]) + l % 4 * 2, 2);
    }
  }
}

void store_matrices(Lane* wave) {
  for (int l = 0; l < 32; ++l) {
    for (int i = 0; i < 4; ++i)
      static_cast<uint32_t*>(wave[8 * i + l / 4].output)[l % 4] =
          static_cast<const uint32_t*>(wave[l].inputs[0])[i];
  }
}

}  // namespace

void meet(Machine& m, State state, Caller caller) {
  if (m.sanitizer) m.sanitizer->waits_at[m.lane->index] = site_of(m, caller);
  wait_in(m, state);
}

void require_in_shared(Machine& m, Caller caller, const void* address, int bytes, int alignment,
                       const char* what) {
  const long long offset = static_cast<const char*>(address) - m.shared;
  const bool is_inside = offset >= 0 && offset + bytes <= m.job.shared_bytes;
  if (is_inside && offset % alignment == 0) return;
  report(m, is_inside ? kMisaligned : kOutOfBounds, m.lane->id, site_of(m, caller), 0,
         "gives %s offset %lld, but it needs %d bytes at a multiple of %d within the %d of shared memory",
         what, offset, bytes, alignment, m.job.shared_bytes);
}

void execute(Machine& m, State state, Lane* wave, int lanes) {
  if (state == State::kShuffle) {
    for (int i = 0; i < lanes; ++i) {
      const int source = wave[i].selector & (m.job.wave_size - 1);
      wave[i].result =
          source < lanes && wave[source].state == state ? wave[source].word : kPoison * 0x01010101u;
    }
  } else if (state == State::kBallot) {
    uint64_t votes = 0;
    for (int i = 0; i < lanes; ++i) votes |= uint64_t(wave[i].state == state && wave[i].word) << i;
    for (int i = 0; i < lanes; ++i) wave[i].result = votes;
  } else if (state >= State::kLoadMatrix) {
    require_whole_wave(m, wave, lanes);
    if (state == State::kLoadMatrix) (lanes == 64 ? transpose_runs_of : load_matrices)(wave);
    if (state == State::kStoreMatrix) store_matrices(wave);
    if (state == State::kMatrix) multiply(m, wave);
    if (state == State::kProduct) issue_product(m, wave);
    if (state == State::kWaitProducts) finish_products(m, wave);
  }
}

int thread_id() { return running->lane->id; }
int block_id(int axis) { return running->block[axis]; }
int grid_size(int axis) { return running->job.grid[axis]; }
char* shared_memory() { return running->shared; }

void sync_block() { meet(*running, State::kSyncBlock, KD_CALLER); }
void sync_wave() { meet(*running, State::kSyncWave, KD_CALLER); }

unsigned shuffle(unsigned word, int source) {
  Machine& m = *running;
  Lane& lane = *m.lane;
  lane.word = word;
  lane.selector = source;
  meet(m, State::kShuffle, KD_CALLER);
  return lane.result;
}

unsigned long long ballot(bool condition) {
  Machine& m = *running;
  Lane& lane = *m.lane;
  lane.word = condition;
  meet(m, State::kBallot, KD_CALLER);
  return lane.result;
}

// Cards choose the first lane.
bool elect() {
  Machine& m = *running;
  Lane& lane = *m.lane;
  lane.word = true;
  meet(m, State::kBallot, KD_CALLER);
  return lane.id % m.job.wave_size == __builtin_ctzll(lane.result);
}

unsigned long long atomic_load(const void* address, int bytes) {
  Machine& m = *running;
  if (m.sanitizer) {
    check_alignment(m, KD_CALLER, address, bytes);
    check_access(m, KD_CALLER, address, bytes, Touch::kAtomicRead);
    acquire_flag(m, address);
  }
  unsigned long long bits = 0;
  memcpy(&bits, address, bytes);
  return bits;
}

unsigned long long atomic_exchange(void* address, int bytes, unsigned long long bits) {
  Machine& m = *running;
  if (m.sanitizer) {
    check_alignment(m, KD_CALLER, address, bytes);
    check_access(m, KD_CALLER, address, bytes, Touch::kExchange);
    acquire_flag(m, address);
    release_flag(m, address);
  }
  unsigned long long old = 0;
  memcpy(&old, address, bytes);
  memcpy(address, &bits, bytes);
  return old;
}

void atomic_store(void* address, int bytes, unsigned long long bits) {
  Machine& m = *running;
  if (m.sanitizer) {
    check_alignment(m, KD_CALLER, address, bytes);
    check_access(m, KD_CALLER, address, bytes, Touch::kAtomicWrite);
    release_flag(m, address);
  }
  memcpy(address, &bits, bytes);
}

void await_change(const int* address) {
  block_on(*running, *reinterpret_cast<const uint32_t*>(address), nullptr);
}

void stmatrix(void* row, const unsigned* words) {
  Machine& m = *running;
  require_shared(m, KD_CALLER, row, Touch::kMatrixWrite, "stmatrix");
  m.lane->output = row;
  m.lane->inputs[0] = words;
  meet(m, State::kStoreMatrix, KD_CALLER);
}

void ldmatrix(unsigned* words, const void* row, bool transposed) {
  Machine& m = *running;
  require_shared(m, KD_CALLER, row, Touch::kMatrixRead, "ldmatrix");
  m.lane->output = words;
  m.lane->inputs[0] = row;
  m.lane->selector = transposed;
  meet(m, State::kLoadMatrix, KD_CALLER);
}

void transpose_runs(unsigned* words, const unsigned* read) {
  Machine& m = *running;
  m.lane->output = words;
  m.lane->inputs[0] = read;
  meet(m, State::kLoadMatrix, KD_CALLER);
}

static void meet_at_matrix(Caller caller, Instruction instruction, Operands operands, void* d,
                           const unsigned* a, const unsigned* b) {
  Machine& m = *running;
  Lane& lane = *m.lane;
  lane.selector = int(instruction);
  lane.word = operands;
  lane.output = d;
  lane.inputs[0] = a;
  lane.inputs[1] = b;
  meet(m, State::kMatrix, caller);
}

void matrix(Instruction instruction, bool is_bf16, float* d, const unsigned* a, const unsigned* b) {
  meet_at_matrix(KD_CALLER, instruction, is_bf16 ? kBfloats : kHalves, d, a, b);
}

void byte_matrix(Instruction instruction, int* d, const unsigned* a, const unsigned* b) {
  meet_at_matrix(KD_CALLER, instruction, kBytes, d, a, b);
}

// The hardware may write at any time up to the wait. So the old bytes go at once and the new ones come last,
// and a kernel that counts on either gets poison.
void copy_async(void* shared, const void* global, int valid) {
  Machine& m = *running;
  Lane& lane = *m.lane;
  Underway::Counts& own = lane.work->counts;
  require_shared(m, KD_CALLER, shared, Touch::kCopy, "an asynchronous copy");
  if (m.sanitizer && valid > 0) {
    check_alignment(m, KD_CALLER, global, 16);
    check_access(m, KD_CALLER, global, valid, Touch::kRead);
  }
  if (valid < 0 || valid > 16 || (valid && reinterpret_cast<uintptr_t>(global) % 16)) {
    fail(m, "thread %d: an asynchronous copy needs 0 to 16 bytes at a multiple of 16, but got %d at %p",
         lane.id, valid, global);
  }
  if (own.end_copy - own.first_copy == kMaxCopies) {
    fail(m, "thread %d has started %d asynchronous copies and waited for none", lane.id, kMaxCopies);
  }
  Copy& copy = lane.work->copies[own.end_copy++ % kMaxCopies];
  copy = {static_cast<char*>(shared), own.copy_group, {}};
  if (valid) memcpy(copy.data, global, valid);
  memset(shared, kPoison, 16);
}

void commit_copies() { ++running->lane->work->counts.copy_group; }

void wait_copies(int pending) {
  Machine& m = *running;
  Underway::Counts& own = m.lane->work->counts;
  for (; own.first_copy != own.end_copy; ++own.first_copy) {
    const Copy& copy = m.lane->work->copies[own.first_copy % kMaxCopies];
    if (own.copy_group - copy.group <= uint32_t(pending)) return;
    memcpy(copy.shared, copy.data, 16);
    if (m.sanitizer) land_copy(m, copy.shared, 16);
  }
  own.first_copy = own.end_copy = 0;
}

#ifndef __F16C__
float half_to_float(unsigned short bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = bits & 0x7fff;
  const float magnitude = rest < 0x400     ? rest * 0x1p-24f
                          : rest >= 0x7c00 ? __builtin_bit_cast(float, rest << 13 | 0x7f800000)
                                           : __builtin_bit_cast(float, (rest << 13) + (112u << 23));
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, magnitude) | sign);
}

unsigned short float_to_half(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  const float magnitude = __builtin_fabsf(x);
  if (x != x) return sign | 0x7e00;
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | uint32_t(__builtin_rintf(magnitude * 0x1p24f));
  return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}
#endif

}  // namespace emu
