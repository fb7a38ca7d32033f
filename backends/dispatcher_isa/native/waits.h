// The wait counters. Vector memory and LDS each finish in order; scalar loads finish in any order.
#pragma once

#include "machine.h"

namespace isa {

// `overwriter` has the queues of a load that will overwrite the operand: it may follow another in its queue.
inline void expect_arrived(Machine& m, Wave& wave, const Operand& operand, u8 overwriter = 0) {
  if (operand.index == kConstant) return;
  for (u32 index = operand.index; index < operand.index + operand.words; ++index) {
    const Pending& load = wave.pending[index];
    if (load.ticket <= wave.finished[load.queue]) continue;
    if (overwriter == 1 << load.queue && load.queue != kScalarQueue) continue;
    fail(m, wave, kNotWaited, wave.exec() ? __builtin_ctzll(wave.exec()) : 0, index, load.step);
  }
}

inline void expect_arrived(Machine& m, Wave& wave, const Step& step) {
  for (const Operand& source : step.sources) expect_arrived(m, wave, source);
  for (const Operand& result : step.results) expect_arrived(m, wave, result, step.queues);
}

inline void issue(Wave& wave, const Step& step) {
  for (int queue = 0; queue < kQueues; ++queue) wave.issued[queue] += step.queues >> queue & 1;
}

inline void await_later(Wave& wave, const Operand& result, Queue queue) {
  for (u32 i = 0; i < result.words; ++i)
    wave.pending[result.index + i] = {wave.issued[queue], wave.step, queue};
}

// Where LDS and scalar loads share a counter, the scalar ones may all be done, so they excuse nothing.
inline void wait(Wave& wave, const i32* allowed) {
  for (int queue = 0; queue < kQueues; ++queue) {
    if (allowed[queue] < 0 || (queue == kScalarQueue && allowed[queue])) continue;
    if (wave.issued[queue] - wave.finished[queue] > u32(allowed[queue])) {
      wave.finished[queue] = wave.issued[queue] - allowed[queue];
    }
  }
}

}  // namespace isa
