// The state of one block of a launch.
#pragma once

#include <string.h>

#include "program.h"

namespace isa {

// NaN in every float type, and no valid address.
constexpr u32 kPoison = 0xfff5fff5;
constexpr int kLanes = 64;
using Row = u32[kLanes];

// A load's data is written at once, but its registers may not be touched until a wait has covered its ticket.
struct Pending {
  u32 ticket, step;
  Queue queue;
};

struct LdsAccess {
  u32 ticket, step;
  u64 lanes;
  Row addresses;
};

// From global memory. Its bytes are poison until a wait covers it.
struct DirectLoad : LdsAccess {
  const u8* sources[kLanes];
};

struct Wave {
  enum State { kRunning, kAtBarrier, kEnded };
  static constexpr u32 kRemembered = 128;  // More than the hardware's counters let be in flight.

  alignas(32) Row vectors[kRegisters - kVector];
  u32 scalars[kVector];
  Pending pending[kRegisters];
  u32 issued[kQueues], finished[kQueues];
  LdsAccess recent[kRemembered];
  u32 lds_accesses;
  u32 published;  // The last LDS ticket that had finished when it signalled the barrier.
  DirectLoad direct[kRemembered];
  u32 direct_loads, landed, published_loads;  // Counts, the last as for `published`.
  bool has_signalled;
  State state;
  u32 id, size, step;
  u8* scratch;

  u64 all_lanes() const { return ~u64(0) >> (kLanes - size); }
  u64 exec() const { return join(scalars[kExec + 1], scalars[kExec]) & all_lanes(); }
  u32* vector(const Operand& operand) { return vectors[operand.index - kVector]; }

  // A card gives zero or an old value for an inactive lane.
  u32 take(const u32* row, u32 lane) const { return exec() >> lane & 1 ? row[lane] : kPoison; }

  u32 receive(const u32* addresses, const u32* row, u32 offset, u32 lane) const {
    for (int sender = size - 1; sender >= 0; --sender) {
      if (exec() >> sender & 1 && (addresses[sender] + offset) / 4 % size == lane) return row[sender];
    }
    return 0;
  }
};

// Who has touched LDS since the last barrier: a bit for each wave in each byte, and the last step in each
// word.
struct Touches {
  u32 *waves, *steps;
};

struct Machine {
  Job job;
  Fault fault;
  Wave* waves;
  u32 wave_count, block[3];
  u8* lds;
  Touches reads, writes;
  Region last_region;
};

// Keeps the first fault. The wave stops after this instruction.
inline void fail(Machine& m, const Wave& wave, Problem problem, u32 lane = 0, u64 place = 0,
                 u32 other_step = 0, u32 other_wave = 0) {
  if (m.fault.problem) return;
  m.fault = {problem, {m.block[0], m.block[1], m.block[2]}, wave.id, lane, wave.step, other_wave, other_step,
             place};
}

inline void poison(void* memory, u64 bytes) {
  for (u64 i = 0; i < (bytes + 3) / 4; ++i) static_cast<u32*>(memory)[i] = kPoison;
}

#define FOR_EACH_LANE(lane, mask) \
  for (u64 rest = (mask), lane; rest && (lane = __builtin_ctzll(rest), true); rest &= rest - 1)

// One line of arithmetic.txt. A 64-bit value takes two rows, and so does each result.
using Function = void (*)(const Wave& wave, u32 lanes, const u32* A, const u32* B, const u32* C, const u32* X,
                          u32* results);
extern const Function kFunctions[];

template <class T>
T get(const u32* rows, u32 lane) {
  if constexpr (sizeof(T) == 8) {
    return __builtin_bit_cast(T, join((rows + kLanes)[lane], rows[lane]));
  } else {
    return __builtin_bit_cast(T, rows[lane]);
  }
}

template <class T>
void put(u32* rows, u32 lane, T value) {
  if constexpr (sizeof(T) == 8) {
    rows[lane] = __builtin_bit_cast(u64, value);
    (rows + kLanes)[lane] = __builtin_bit_cast(u64, value) >> 32;
  } else {
    rows[lane] = __builtin_bit_cast(u32, value);
  }
}

}  // namespace isa
