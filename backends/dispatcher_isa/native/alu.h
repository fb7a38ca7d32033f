// Runs a line of arithmetic.txt on a wave.
#pragma once

#include "operands.h"
#include "waits.h"

namespace isa {

inline u32 lane_count(const Wave& wave, const Step& step) { return step.flags & kUniform ? 8 : wave.size; }

inline void compute(Wave& wave, const Step& step, Rows* results) {
  const u32 lanes = lane_count(wave, step);
  Rows spare[4];
  const u32* sources[4];
  for (int i = 0; i < 4; ++i) {
    sources[i] =
        read(wave, step.sources[i], lanes, spare[i], !i && step.flags & kPermuted ? step.from : nullptr);
  }
  u32* first = results->words;
  kFunctions[step.function](wave, lanes, sources[0], sources[1], sources[2], sources[3], first);
  if (step.flags & kClamp)
    FOR_LANES(l, lanes) put(first, l, min_num(max_num(get<float>(first, l), 0.f), 1.f));
}

inline void commit(Wave& wave, const Step& step, Rows* results) {
  const u64 active = (step.flags & kAllLanes ? wave.all_lanes() : wave.exec()) & ~step.disabled;
  for (int i = 0; i < 3; ++i) {
    if (step.results[i].words) write(wave, step.results[i], results[i].words, lane_count(wave, step), active);
  }
}

inline void run_alu(Machine& m, Wave& wave, const Step& step) {
  Rows results[3], others[3];
  compute(wave, step, results);
  if (step.flags & kPaired) {
    const Step& other = (&step)[1];
    expect_arrived(m, wave, other);
    compute(wave, other, others);
    commit(wave, other, others);
  }
  commit(wave, step, results);
  if (step.flags & kSetsExec) memcpy(wave.scalars + kExec, wave.scalars + step.results[0].index, sizeof(u64));
  if (step.queues) {  // An exchange through the LDS crossbar.
    issue(wave, step);
    await_later(wave, step.results[0], kLdsQueue);
  }
}

}  // namespace isa
