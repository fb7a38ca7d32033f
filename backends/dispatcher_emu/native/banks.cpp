// Bank conflicts. Between two meetings of a wave, the n-th access of each lane at one site is one
// instruction.
#include "sanitizer.h"

namespace emu {
namespace {

// The most distinct words that these lanes want from one bank. Lanes that want the same word share a cycle.
int cycles_of(const WaveAccess& access, uint64_t lanes, int width, int banks) {
  uint32_t wanted[64][64];
  int counts[64] = {}, most = 0;
  for (; lanes; lanes &= lanes - 1) {
    const uint32_t offset = access.offsets[__builtin_ctzll(lanes)];
    for (uint32_t word = offset / 4; word <= (offset + width - 1) / 4; ++word) {
      int &count = counts[word % banks], i = 0;
      while (i < count && wanted[word % banks][i] != word) ++i;
      if (i == count) wanted[word % banks][count++] = word;
      if (count > most) most = count;
    }
  }
  return most;
}

}  // namespace

void note_banks(Machine& m, int site, uint32_t offset) {
  Sanitizer& s = *m.sanitizer;
  auto& cursor = s.cursors[site];
  int& link = cursor.turn == s.turn ? s.instructions[cursor.current].next : cursor.first;
  if (!link) {
    if (s.instruction_count + 1 == kMaxInstructions) {
      fail(m, "the sanitizer follows %d accesses to shared memory between two barriers at most",
           kMaxInstructions);
    }
    WaveAccess& access = s.instructions[link = ++s.instruction_count];
    access.next = access.lanes = 0;
    access.site = site;
  }
  cursor.current = link;
  cursor.turn = s.turn;
  const int lane = m.lane->id % m.job.wave_size;
  s.instructions[link].lanes |= uint64_t(1) << lane;
  s.instructions[link].offsets[lane] = offset;
}

void count_conflicts(Machine& m) {
  Sanitizer& s = *m.sanitizer;
  for (; s.instruction_count; --s.instruction_count) {
    const WaveAccess& access = s.instructions[s.instruction_count];
    Site& site = s.sites[access.site];
    const BankRule& rule = s.report->rules[site.writes][__builtin_ctz(site.width)];
    uint64_t phases[8] = {};
    for (int lane = 0; lane < m.job.wave_size; ++lane) {
      phases[rule.phase_of_lane[lane]] |= access.lanes & uint64_t(1) << lane;
    }
    for (uint64_t lanes : phases) {
      if (!lanes) continue;
      const int cycles = cycles_of(access, lanes, site.width, rule.banks);
      site.cycles += cycles;
      site.conflicts += cycles - 1;
      if (cycles > site.ways) site.ways = cycles;
    }
    ++site.instructions;
    s.cursors[access.site].first = 0;
  }
}

}  // namespace emu
