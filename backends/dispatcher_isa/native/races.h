// Finds LDS accesses of two waves with no wait and barrier between them.
//
// Waves run one after another from barrier to barrier, so which of two accesses comes first means nothing.
// An access counts until a barrier that its wave signals after it has waited for that access.
#pragma once

#include "machine.h"

namespace isa {

inline void mark(Machine& m, const Wave& wave, const LdsAccess& access) {
  const Step& step = m.job.steps[access.step];
  const Touches touches = step.kind == kLoad ? m.reads : m.writes;
  const u32 bytes = step.bytes, own = 1u << wave.id, index = access.step;
  FOR_EACH_LANE(lane, access.lanes) {
    const u32 first = access.addresses[lane];
    u32* waves = touches.waves + first;
    for (u64 i = 0; i < bytes; ++i) waves[i] |= own;
    for (u64 word = first / 4; word <= (first + bytes - 1) / 4; ++word) touches.steps[word] = index;
  }
}

// A loop of compare-and-swap starts with a plain load, whose value is only a guess.
inline bool may_overlap(const Step& one, const Step& other) {
  return one.kind == kAtomic && (other.kind == kAtomic || (other.kind == kLoad && one.sources[3].words));
}

inline void expect_untouched(Machine& m, const Wave& wave, const LdsAccess& access, const Touches& touches) {
  const Step& step = m.job.steps[access.step];
  const u32 bytes = step.bytes, others = ~(1u << wave.id);
  FOR_EACH_LANE(lane, access.lanes) {
    u32 address = access.addresses[lane], seen = 0;
    for (u64 i = 0; i < bytes; ++i) seen |= (touches.waves + address)[i];
    if (!(seen & others)) continue;
    while (!(touches.waves[address] & others)) ++address;
    const u32 other_step = touches.steps[address / 4];
    if (may_overlap(step, m.job.steps[other_step]) || may_overlap(m.job.steps[other_step], step)) continue;
    return fail(m, wave, kRace, lane, address, other_step, __builtin_ctz(touches.waves[address] & others));
  }
}

inline void touch_lds(Machine& m, Wave& wave, u64 lanes, const u32* addresses) {
  if (m.wave_count == 1) return;
  LdsAccess& access = wave.recent[wave.lds_accesses++ % Wave::kRemembered];
  access.ticket = wave.issued[kLdsQueue], access.step = wave.step, access.lanes = lanes;
  memcpy(access.addresses, addresses, sizeof(Row));
  expect_untouched(m, wave, access, m.writes);
  if (m.job.steps[wave.step].kind != kLoad) expect_untouched(m, wave, access, m.reads);
  mark(m, wave, access);
}

// At a barrier, and at a block's start: only what is still in flight is left.
inline void forget_published(Machine& m) {
  memset(m.reads.waves, 0, sizeof(u32) * m.job.lds_bytes);
  memset(m.writes.waves, 0, sizeof(u32) * m.job.lds_bytes);
  for (Wave* wave = m.waves; wave < m.waves + m.wave_count; ++wave) {
    for (u32 i = 0; i < min(wave->lds_accesses, Wave::kRemembered); ++i) {
      if (wave->recent[i].ticket > wave->published) mark(m, *wave, wave->recent[i]);
    }
    for (u32 i = wave->published_loads; i < wave->direct_loads; ++i)
      mark(m, *wave, wave->direct[i % Wave::kRemembered]);
  }
}

}  // namespace isa
