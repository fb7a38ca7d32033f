// Races, and reads of unwritten memory. Two accesses to a byte race if one writes, they are not both atomic,
// and nothing orders them, whatever order the emulator happened to run them in.
#include <stdio.h>
#include <string.h>

#include "shadow.h"

namespace emu {
namespace {

// Whether it is of the running cluster.
bool is_current(const Machine& m, Access access) { return access.time >= m.sanitizer->cluster_start; }

bool is_own_block(const Machine& m, Access access) {
  return is_current(m, access) && uint32_t(access.lane - m.rank * m.block_lanes) < uint32_t(m.block_lanes);
}

bool is_own_wave(const Machine& m, Access access) {
  return is_current(m, access) && (access.lane ^ m.lane->index) < m.job.wave_size;
}

int thread_of(const Machine& m, Access access) { return m.lanes[access.lane].id; }

Clock* own_clock(const Machine& m) { return m.sanitizer->clocks.of_lane[m.lane->index]; }

// Gives the place of this site's code among the guesses, or the first that is free.
uint32_t& find_guess(const Machine& m, int site) {
  Sanitizer& s = *m.sanitizer;
  size_t i = 0;
  while (i < kMaxGuesses - 1 && s.guesses[i] && s.guesses[i] != s.sites[site].frames[0]) ++i;
  return s.guesses[i];
}

bool is_atomic(const Machine& m, Access access) {
  const Site& site = m.sanitizer->sites[access.site];
  return access.kind == Access::kAtomic || (!site.writes && find_guess(m, access.site) == site.frames[0]);
}

bool conflicts(const Machine& m, Access own, Access other) {
  return !is_ordered(m, other) && !(is_atomic(m, own) && is_atomic(m, other));
}

const char* verb_of(const Machine& m, Access access) {
  const bool writes = m.sanitizer->sites[access.site].writes;
  return access.kind == Access::kAtomic ? "atomically updates" : writes ? "writes" : "reads";
}

struct SharedPlace {
  size_t offset;
  const char* name;
};

// In its `__shared__` variable, whichever block of the cluster holds it.
SharedPlace place_of(const Machine& m, const char* shared) {
  const uintptr_t own = uintptr_t(m.shared) + offset_of(m, shared);
  const Region variable = shared_region_near(m, own);
  return {own - variable.first, variable.name};
}

[[noreturn]] void report_race(Machine& m, Access own, Access other, const char* address) {
  const Region region = nearest_region(m, uintptr_t(address));
  char deed[160];
  if (is_shared(m, address)) {
    const auto [offset, name] = place_of(m, address);
    snprintf(deed, sizeof deed, "%s byte %zu of %s", verb_of(m, own), offset, name);
  } else if (uintptr_t(address) >= region.first && uintptr_t(address) < region.end) {
    snprintf(deed, sizeof deed, "%s byte %zu of %s", verb_of(m, own), uintptr_t(address) - region.first,
             region.name);
  } else {
    snprintf(deed, sizeof deed, "%s global memory at %p", verb_of(m, own), address);
  }
  if (other.kind == Access::kTransfer) {
    report(m, kRace, m.lane->id, own.site, other.site,
           "%s, but has not waited for the transfer to there, at the barrier at byte %u", deed,
           offset_of(m, m.cluster.barriers[other.lane].address));
  }
  if (other.in_flight) {
    report(m, kRace, m.lane->id, own.site, other.site,
           "%s, but thread %d has not waited for its asynchronous copy to there", deed, thread_of(m, other));
  }
  if (!is_own_block(m, other)) {
    int32_t block[3];
    find_block(m, other, block);
    report(m, kRace, m.lane->id, own.site, other.site,
           "%s, which thread %d of block (%d, %d, %d) %s; blocks run in any order, so is an atomic or a "
           "fence missing?",
           deed, thread_of(m, other), block[0], block[1], block[2], verb_of(m, other));
  }
  report(m, kRace, m.lane->id, own.site, other.site, "%s, which thread %d %s, with no %s between", deed,
         thread_of(m, other), verb_of(m, other),
         is_own_wave(m, other) ? "wave or block barrier"
         : m.cluster.is_used   ? "barrier"
                               : "block barrier");
}

// TMA and wgmma can overtake the ordinary accesses that a barrier has ordered before them.
void require_fence(Machine& m, Access own, Access other, const char* shared) {
  if (!other.time || other.is_async() || covers(m, own_clock(m), other, true)) return;
  report(m, kRace, m.lane->id, own.site, other.site,
         "%s byte %u of shared memory by TMA or wgmma, which thread %d %s, with no proxy fence between",
         own.kind == Access::kTransfer ? "writes" : "reads", offset_of(m, shared), thread_of(m, other),
         verb_of(m, other));
}

// No poison can show this by the result: a maximum or a minimum drops it.
void check_output_read(Machine& m, Access own, const char* address) {
  const Inspection& inspection = *m.sanitizer->report;
  for (int i = 0; i < inspection.region_count; ++i) {
    const Region& region = inspection.regions[i];
    const size_t offset = uintptr_t(address) - region.first;
    if (offset >= region.end - region.first || uint8_t(*address) != region.poison) continue;
    report(m, kUnwritten, m.lane->id, own.site, 0,
           "%s byte %zu of the output %s, which nothing has written yet; zero_outputs=True clears it first",
           verb_of(m, own), offset, region.name);
  }
}

void check_read(Machine& m, Access own, const Shadow& byte, const char* address) {
  if (!byte.write.time && byte.reads[1].kind != Access::kAtomic) check_output_read(m, own, address);
  if (!byte.write.time && is_shared(m, address)) {
    const auto [offset, name] = place_of(m, address);
    report(m, kUnwritten, m.lane->id, own.site, 0,
           "reads byte %zu of %s, which nothing has written yet; is a barrier missing?", offset, name);
  }
  if (byte.write.in_flight || conflicts(m, own, byte.write)) report_race(m, own, byte.write, address);
  for (Access other : byte.reads) {
    const bool one_updates = own.kind == Access::kAtomic || other.kind == Access::kAtomic;
    if (one_updates && conflicts(m, own, other)) report_race(m, own, other, address);
  }
}

void note_read(const Machine& m, Access own, Shadow& byte) {
  if (own.kind == Access::kAtomic) {
    if (is_ordered(m, byte.reads[0]) && !is_ordered(m, byte.reads[1])) byte.reads[0] = byte.reads[1];
    byte.reads[1] = own;
  } else if (is_ordered(m, byte.reads[0])) {
    byte.reads[0] = own;
  } else if (!own.is_of_wave() || !is_own_wave(m, byte.reads[0])) {
    byte.reads[1] = own;
  }
}

// Gives an unordered earlier write, if there is one: that is harmless where both write the same value.
Access check_write(Machine& m, Access own, const Shadow& byte, const char* address) {
  if (byte.write.in_flight) report_race(m, own, byte.write, address);
  for (Access read : byte.reads) {
    if (conflicts(m, own, read)) report_race(m, own, read, address);
  }
  return conflicts(m, own, byte.write) ? byte.write : Access{};
}

Access write_bytes(Machine& m, Access own, const char* first, int size) {
  Access rival = {};
  each_byte(m, first, size, [&](Shadow& byte, const char* address) {
    // Atomics on one place have an order, so whoever counts last may reset the counter.
    if (byte.reads[1].kind == Access::kAtomic && is_ordered(m, byte.reads[1])) {
      if (is_atomic(m, byte.reads[0])) byte.reads[0] = {};
      if (byte.write.kind == Access::kAtomic) byte.write = {};
      byte.reads[1] = {};
    }
    if (const Access other = check_write(m, own, byte, address); other.time) rival = other;
    byte.write = own;
  });
  return rival;
}

// A hook runs before its access, and g++ gives none to the store of `s[i] += x`. So stores are also found
// afterwards, by their effect.
void settle(Machine& m, const Watch& watch) {
  if (!watch.size || !memcmp(watch.address, watch.before, watch.size)) return;
  Site site = m.sanitizer->sites[watch.site];
  site.writes = true;
  const Access own = access_now(m, intern(m, site), Access::kPlain);
  const Access rival = watch.rival.time ? watch.rival : write_bytes(m, own, watch.address, watch.size);
  if (rival.time) report_race(m, own, rival, watch.address);
  if (is_shared(m, watch.address)) note_banks(m, own.site, offset_of(m, watch.address));
}

void add_watch(Machine& m, int site, const char* address, int size, Access rival) {
  Sanitizer& s = *m.sanitizer;
  Watch& watch = s.watches[s.watch_count % kWatches];
  if (s.watch_count++ >= kWatches) settle(m, watch);
  watch = {address, uint16_t(size), uint16_t(site), rival, {}};
  memcpy(watch.before, address, size);
}

// A store that has a hook accounts for whatever changes there from now on.
void drop_watches(Machine& m, const char* address, int size) {
  Sanitizer& s = *m.sanitizer;
  for (int i = 0; i < s.watch_count && i < kWatches; ++i) {
    Watch& watch = s.watches[i];
    if (watch.address >= address + size || address >= watch.address + watch.size) continue;
    settle(m, watch);
    watch.size = 0;
  }
}

}  // namespace

Access access_now(const Machine& m, int site, Access::Kind kind) {
  return {m.sanitizer->clock, uint32_t(site), uint32_t(m.lane->index), kind};
}

bool is_ordered(const Machine& m, Access access) {
  const Sanitizer& s = *m.sanitizer;
  if (!access.time) return true;
  if (access.kind != Access::kTransfer && is_own_block(m, access)) {
    const int own = m.lane->index;
    if (access.lane == own || access.time < s.block_barriers[m.rank]) return true;
    if (is_own_wave(m, access) &&
        (access.is_of_wave() || access.time < s.wave_barriers[own / m.job.wave_size]))
      return true;
  }
  return covers(m, own_clock(m), access);
}

void touch_bytes(Machine& m, int site, const char* address, int size, Touch touch) {
  const bool atomic =
      touch == Touch::kAtomicRead || touch == Touch::kAtomicWrite || touch == Touch::kExchange;
  Access own = access_now(m, site,
                          atomic                        ? Access::kAtomic
                          : touch == Touch::kMatrixRead ? Access::kOfWave
                                                        : Access::kPlain);
  own.in_flight = touch == Touch::kCopy;
  if (is_shared(m, address)) note_banks(m, site, offset_of(m, address));
  drop_watches(m, address, size);
  if (atomic || !writes(touch)) {
    each_byte(m, address, size, [&](Shadow& byte, const char* at) {
      if (touch == Touch::kExchange && !byte.write.time) byte.write = own;
      check_read(m, own, byte, at);
      note_read(m, own, byte);
    });
    if (touch == Touch::kRead) add_watch(m, site, address, size, {});
    return;
  }
  const Access rival = write_bytes(m, own, address, size);
  if (rival.time && touch != Touch::kWrite) report_race(m, own, rival, address);
  if (rival.time) add_watch(m, site, address, size, rival);
}

// The place in the code of a read that has once led here counts as atomic from then on.
void allow_stale_read(const void* address) {
  Machine& m = *running;
  if (!m.sanitizer) return;
  Sanitizer& s = *m.sanitizer;
  for (int i = 0; i < s.watch_count && i < kWatches; ++i) {
    const Watch& watch = s.watches[i];
    if (watch.address == address && !watch.rival.time)
      find_guess(m, watch.site) = s.sites[watch.site].frames[0];
  }
}

void start_transfer(Machine& m, const Transfer& transfer, int barrier) {
  settle_watches(m);
  const Access own = {m.sanitizer->clock, uint32_t(transfer.site), uint32_t(barrier), Access::kTransfer,
                      true};
  each_shared_byte(m, transfer.shared, transfer.bytes, [&](Shadow& byte, const char* address) {
    if (const Access rival = check_write(m, own, byte, address); rival.time)
      report_race(m, own, rival, address);
    const Access earlier[] = {byte.write, byte.reads[0], byte.reads[1]};
    for (int i = 0; transfer.map && i < 3; ++i) require_fence(m, own, earlier[i], address);
    byte = {own};
  });
}

// Other threads see a copy only after a barrier that follows the wait.
void land_copy(Machine& m, const char* shared, int bytes) {
  each_shared_byte(m, shared, bytes, [&](Shadow& byte, const char*) {
    byte.write.in_flight = false;
    byte.write.time = m.sanitizer->clock;
  });
}

void start_async_read(Machine& m, Access own, const char* shared, int bytes) {
  each_shared_byte(m, shared, bytes, [&](Shadow& byte, const char* address) {
    check_read(m, own, byte, address);
    require_fence(m, own, byte.write, address);
  });
}

void end_async_read(Machine& m, Access own, uint32_t start, const char* shared, int bytes) {
  each_shared_byte(m, shared, bytes, [&](Shadow& byte, const char* address) {
    if (byte.write.time >= start) {
      report(m, kRace, m.lane->id, own.site, byte.write.site,
             "reads byte %u of shared memory by TMA or wgmma, which is overwritten before the wait for that",
             offset_of(m, address));
    }
    note_read(m, own, byte);
  });
}

void settle_watches(Machine& m) {
  Sanitizer& s = *m.sanitizer;
  for (int i = s.watch_count < kWatches ? 0 : s.watch_count - kWatches; i < s.watch_count; ++i) {
    settle(m, s.watches[i % kWatches]);
  }
  s.watch_count = 0;
}

uint32_t tick(Machine& m) {
  settle_watches(m);
  return ++m.sanitizer->clock;
}

}  // namespace emu
