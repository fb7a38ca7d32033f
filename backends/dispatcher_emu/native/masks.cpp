// Shuffles, votes and barriers among the lanes of a mask, and masks that take a wave to be 32 lanes.
#include "emu/cuda.h"
#include "sanitizer.h"

namespace emu {
namespace {

constexpr uint64_t kLowerHalf = 0xffffffff;

// One lane's call.
struct Among {
  State operation;
  uint64_t mask;
  int bits, line, site;

  bool is_like(const Among& other) const {
    return operation == other.operation && mask == other.mask && line == other.line && site == other.site;
  }
};

const Among& call_of(const Lane& lane) { return *static_cast<const Among*>(lane.inputs[0]); }

uint64_t meet_among(Machine& m, Caller caller, Among call) {
  Lane& lane = *m.lane;
  const int position = lane.id % m.job.wave_size;
  call.site = site_of(m, caller);
  if (!(call.mask >> position & 1)) {
    const bool is_narrow = call.bits == 32 && position >= 32;
    report(m, is_narrow ? kWaveSize : kDivergence, lane.id, call.site, 0, "is not in the mask 0x%llx of %s%s",
           static_cast<unsigned long long>(call.mask), describe(call.operation),
           is_narrow ? ": the kernel assumes 32 lanes, and this wave has 64. A mask needs 64 bits" : "");
  }
  lane.inputs[0] = &call;
  meet(m, State::kAmong, caller);
  return lane.result;
}

// A mask of 0xffffffff stands for the whole wave. That is what its author meant only if the kernel knows of
// more than 32 lanes, which shows when a shuffle reaches that far.
void note_mask(Machine& m, Caller caller, int bits, int step) {
  NarrowMask& narrow = m.cuda.narrow_mask;
  narrow.is_meant |= step >= 32;
  if (narrow.site || bits != 32 || m.lane->id % m.job.wave_size < 32) return;
  narrow = {narrow.is_meant, site_of(m, caller), m.lane->id, {m.block[0], m.block[1], m.block[2]}};
}

Lane* carry_out(Machine& m, Lane* wave, int lanes, uint64_t group) {
  Lane* first = wave + __builtin_ctzll(group);
  const State operation = call_of(*first).operation;
  if (operation == State::kSyncWave && m.sanitizer) {
    m.sanitizer->wave_barriers[wave->index / m.job.wave_size] = ++m.sanitizer->clock;
    share_clocks(m, wave, lanes);
  }
  uint64_t votes = 0;
  for (int i = 0; i < lanes; ++i) votes |= uint64_t(group >> i & 1 && wave[i].word) << i;
  for (int i = 0; i < lanes; ++i) {
    if (!(group >> i & 1)) continue;
    const int source = wave[i].selector & (m.job.wave_size - 1);
    wave[i].result = operation == State::kBallot ? votes
                     : group >> source & 1       ? wave[source].word
                                                 : kPoison * 0x01010101u;
    wave[i].state = State::kReady;
  }
  return first;
}

}  // namespace

// A call goes ahead once all the lanes of its mask are in it, or have returned. With none such, lanes have
// branched apart, and of the calls that can do without the others the earliest in the source goes first.
Lane* advance_masked(Machine& m, Lane* wave, int lanes) {
  uint64_t live = 0, waiting = 0;
  for (int i = 0; i < lanes; ++i) {
    live |= uint64_t(wave[i].state != State::kReturned) << i;
    waiting |= uint64_t(wave[i].state == State::kAmong) << i;
  }
  const auto first_of = [&](uint64_t group) -> Lane& { return wave[__builtin_ctzll(group)]; };
  uint64_t earliest = 0, stuck = 0, absent = 0;
  for (uint64_t rest = waiting, group; rest; rest &= ~group) {
    const Among& call = call_of(first_of(rest));
    group = 0;
    for (int i = 0; i < lanes; ++i) group |= uint64_t(rest >> i & 1 && call_of(wave[i]).is_like(call)) << i;
    uint64_t missing = call.mask & live & ~group;
    if (!missing) return carry_out(m, wave, lanes, group);
    if (call.bits == 32) missing &= (group & kLowerHalf ? kLowerHalf : 0) | (group >> 32 ? ~kLowerHalf : 0);
    if (call.bits && missing) {
      if (!stuck) stuck = group, absent = missing;
    } else if (!earliest || call.line < call_of(first_of(earliest)).line) {
      earliest = group;
    }
  }
  if (earliest) return carry_out(m, wave, lanes, earliest);
  const Lane &leader = first_of(stuck), &other = first_of(absent);
  report(m, kDivergence, leader.id, call_of(leader).site,
         m.sanitizer ? m.sanitizer->waits_at[other.index] : 0,
         "waits in %s, but thread %d, which its mask names, is in %s elsewhere",
         describe(call_of(leader).operation), other.id,
         describe(other.state == State::kAmong ? call_of(other).operation : other.state));
}

void check_narrow_masks(Machine& m) {
  const NarrowMask& narrow = m.cuda.narrow_mask;
  if (!narrow.site || narrow.is_meant) return;
  for (int axis = 0; axis < 3; ++axis) m.block[axis] = narrow.block[axis];
  report(m, kWaveSize, narrow.thread, narrow.site, 0,
         "is beyond the 32 lanes of the mask 0xffffffff, and no shuffle reaches further than 31: the kernel "
         "assumes "
         "32 lanes, and this wave has 64. Use warpSize and the mask ~0ull, or give shuffles a width of 32");
}

unsigned shuffle_among(unsigned long long mask, int bits, int line, unsigned word, int source, int step,
                       int width) {
  Machine& m = *running;
  if (width < 1 || width > m.job.wave_size || width & (width - 1)) {
    report(m, kWaveSize, m.lane->id, site_of(m, KD_CALLER), 0,
           "shuffles with a width of %d; expected a power of two up to the wave's %d lanes", width,
           m.job.wave_size);
  }
  if (width > 32) note_mask(m, KD_CALLER, bits, step);
  m.lane->word = word;
  m.lane->selector = source;
  return meet_among(m, KD_CALLER, {State::kShuffle, mask, bits, line});
}

unsigned long long ballot_among(unsigned long long mask, int bits, int line, bool condition) {
  Machine& m = *running;
  note_mask(m, KD_CALLER, bits, 0);
  m.lane->word = condition;
  return meet_among(m, KD_CALLER, {State::kBallot, mask, bits, line});
}

void sync_among(unsigned long long mask, int bits, int line) {
  meet_among(*running, KD_CALLER, {State::kSyncWave, mask, bits, line});
}

}  // namespace emu
