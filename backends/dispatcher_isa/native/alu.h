// Runs a line of arithmetic.txt on a wave.
#pragma once

#include "operands.h"
#include "waits.h"

namespace isa {

inline u32 lane_count(const Wave& wave, const Step& step) { return step.flags & kUniform ? 8 : wave.size; }

// A bit for each of three sources and for the result: whether M0 is added to its register's number.
inline u32 indexed_operands(const Wave& wave, const Step& step) {
  return step.numbers[0] | (step.flags & kUniform ? 0 : wave.scalars[kIndexMode]);
}

// Beyond the kernel's registers, a source is poison and a result is dropped.
inline Step indexed(const Machine& m, const Wave& wave, Step step) {
  const u32 shift = step.numbers[0] ? wave.scalars[kM0] : wave.scalars[kM0] & 255;
  for (int i = 0; i < 4; ++i) {
    Operand& operand = i < 3 ? step.sources[i] : step.results[0];
    if (!(indexed_operands(wave, step) >> i & 1) || !(step.numbers[0] || is_vector(operand))) continue;
    const u32 end = is_vector(operand) ? kVector + m.job.vector_registers : kTtmp;
    if (u64(shift) + operand.index + operand.words <= end) {
      operand.index += shift;
    } else {
      operand.index = kConstant, operand.constant = join(kPoison, kPoison), operand.words *= i < 3;
    }
  }
  return step;
}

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

inline void run_alu(Machine& m, Wave& wave, const Step& step, const Step& other) {
  Rows results[3], others[3];
  expect_arrived(m, wave, step);
  compute(wave, step, results);
  if (step.flags & kPaired) {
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
