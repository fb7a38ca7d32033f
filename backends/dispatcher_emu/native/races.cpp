// Races and unwritten reads in shared memory. Two accesses to a byte race if one writes and no barrier lies
// between them, whatever order the emulator happened to run them in.
#include <string.h>

#include "sanitizer.h"

namespace emu {
namespace {

bool is_own_wave(const Machine& m, Access access) { return (access.lane ^ m.lane->index) < m.job.wave_size; }

int thread_of(const Machine& m, Access access) { return m.lanes[access.lane].id; }

Clock* own_clock(const Machine& m) { return m.sanitizer->clocks.of_lane[m.lane->index]; }

bool is_current(const Machine& m, Access access) { return access.time >= m.sanitizer->cluster_start; }

bool conflicts(const Machine& m, Access own, Access other) {
  return !is_ordered(m, other) && !(own.kind == Access::kAtomic && other.kind == Access::kAtomic);
}

const char* verb_of(const Machine& m, Access access) {
  return m.sanitizer->sites[access.site].writes ? "writes" : "reads";
}

[[noreturn]] void report_race(Machine& m, Access own, Access other, uint32_t offset) {
  const char* verb = verb_of(m, own);
  if (other.kind == Access::kTransfer) {
    report(m, kRace, m.lane->id, own.site, other.site,
           "%s byte %u of shared memory, but has not waited for the transfer to there, at the barrier at "
           "byte %u",
           verb, offset, offset_of(m, m.cluster.barriers[other.lane].address));
  }
  if (other.in_flight) {
    report(m, kRace, m.lane->id, own.site, other.site,
           "%s byte %u of shared memory, but thread %d has not waited for its asynchronous copy to there",
           verb, offset, thread_of(m, other));
  }
  report(m, kRace, m.lane->id, own.site, other.site,
         "%s byte %u of shared memory, which thread %d %s, with no %s between", verb, offset,
         thread_of(m, other), verb_of(m, other),
         is_own_wave(m, other) ? "wave or block barrier"
         : m.cluster.is_used   ? "barrier"
                               : "block barrier");
}

// TMA and wgmma can overtake the ordinary accesses that a barrier has ordered before them.
void require_fence(Machine& m, Access own, Access other, uint32_t offset) {
  if (!is_current(m, other) || other.is_async() || covers(m, own_clock(m), other, true)) return;
  report(m, kRace, m.lane->id, own.site, other.site,
         "%s byte %u of shared memory by TMA or wgmma, which thread %d %s, with no proxy fence between",
         verb_of(m, own), offset, thread_of(m, other), verb_of(m, other));
}

// Neighbours mostly have the same history, and then the same fate.
template <class Visit>
void each_byte(Machine& m, const void* shared, int size, Visit visit) {
  const uint32_t first = offset_of(m, shared);
  Shadow *bytes = m.sanitizer->shadow[rank_of(m, shared)] + first, before;
  for (int i = 0; i < size; ++i) {
    if (i && !memcmp(&bytes[i], &before, sizeof before)) {
      bytes[i] = bytes[i - 1];
    } else {
      before = bytes[i];
      visit(bytes[i], first + i);
    }
  }
}

void check_read(Machine& m, Access own, const Shadow& byte, uint32_t offset) {
  if (!is_current(m, byte.write)) {
    report(m, kUnwritten, m.lane->id, own.site, 0,
           "reads byte %u of shared memory, which nothing has written yet; is a barrier missing?", offset);
  }
  if (byte.write.in_flight || conflicts(m, own, byte.write)) report_race(m, own, byte.write, offset);
}

void note_read(const Machine& m, Access own, Shadow& byte) {
  if (is_ordered(m, byte.reads[0])) {
    byte.reads[0] = own;
  } else if (!own.is_of_wave() || !is_own_wave(m, byte.reads[0])) {
    byte.reads[1] = own;
  }
}

void read_bytes(Machine& m, Access own, uint32_t first, int size) {
  each_byte(m, m.shared + first, size, [&](Shadow& byte, uint32_t offset) {
    check_read(m, own, byte, offset);
    note_read(m, own, byte);
  });
}

// Gives an unordered earlier write, if there is one: that is harmless where both write the same value.
Access check_write(Machine& m, Access own, const Shadow& byte, uint32_t offset) {
  if (byte.write.in_flight && is_current(m, byte.write)) report_race(m, own, byte.write, offset);
  for (Access read : byte.reads) {
    if (conflicts(m, own, read)) report_race(m, own, read, offset);
  }
  return conflicts(m, own, byte.write) ? byte.write : Access{};
}

Access write_bytes(Machine& m, Access own, uint32_t first, int size) {
  Access rival = {};
  each_byte(m, m.shared + first, size, [&](Shadow& byte, uint32_t offset) {
    if (const Access other = check_write(m, own, byte, offset); other.time) rival = other;
    byte.write = own;
  });
  return rival;
}

// A hook runs before its access, and g++ gives none to the store of `s[i] += x`. So stores are also found
// afterwards, by their effect.
void settle(Machine& m, const Watch& watch) {
  if (!watch.size || !memcmp(m.shared + watch.offset, watch.before, watch.size)) return;
  Site site = m.sanitizer->sites[watch.site];
  site.writes = true;
  const Access own = access_now(m, intern(m, site), Access::kPlain);
  const Access rival = watch.rival.time ? watch.rival : write_bytes(m, own, watch.offset, watch.size);
  if (rival.time) report_race(m, own, rival, watch.offset);
  note_banks(m, own.site, watch.offset);
}

void add_watch(Machine& m, int site, uint32_t offset, int size, Access rival) {
  Sanitizer& s = *m.sanitizer;
  Watch& watch = s.watches[s.watch_count % kWatches];
  if (s.watch_count++ >= kWatches) settle(m, watch);
  watch = {offset, uint16_t(size), uint16_t(site), rival, {}};
  memcpy(watch.before, m.shared + offset, size);
}

// A store that has a hook accounts for whatever changes there from now on.
void drop_watches(Machine& m, uint32_t offset, int size) {
  Sanitizer& s = *m.sanitizer;
  for (int i = 0; i < s.watch_count && i < kWatches; ++i) {
    Watch& watch = s.watches[i];
    if (watch.offset >= offset + size || offset >= watch.offset + watch.size) continue;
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
  if (!is_current(m, access)) return true;
  if (access.kind != Access::kTransfer) {
    const int own = m.lane->index;
    const bool is_own_block = uint32_t(access.lane - (own - m.lane->id)) < uint32_t(m.block_lanes);
    if (access.lane == own || (is_own_block && access.time < s.block_barriers[m.rank])) return true;
    if (is_own_wave(m, access) &&
        (access.is_of_wave() || access.time < s.wave_barriers[own / m.job.wave_size]))
      return true;
  }
  return covers(m, own_clock(m), access);
}

void touch_shared(Machine& m, int site, uint32_t offset, int size, Touch touch) {
  const bool is_atomic = touch == Touch::kAtomicRead || touch == Touch::kAtomicWrite;
  Access own = access_now(m, site,
                          is_atomic                     ? Access::kAtomic
                          : touch == Touch::kMatrixRead ? Access::kOfWave
                                                        : Access::kPlain);
  own.in_flight = touch == Touch::kCopy;
  note_banks(m, site, offset);
  drop_watches(m, offset, size);
  if (!writes(touch)) {
    read_bytes(m, own, offset, size);
    if (touch == Touch::kRead) add_watch(m, site, offset, size, {});
    return;
  }
  const Access rival = write_bytes(m, own, offset, size);
  if (rival.time && touch != Touch::kWrite) report_race(m, own, rival, offset);
  if (rival.time) add_watch(m, site, offset, size, rival);
}

void start_transfer(Machine& m, const Transfer& transfer, int barrier) {
  settle_watches(m);
  const Access own = {m.sanitizer->clock, uint32_t(transfer.site), uint32_t(barrier), Access::kTransfer,
                      true};
  each_byte(m, transfer.shared, transfer.bytes, [&](Shadow& byte, uint32_t offset) {
    if (const Access rival = check_write(m, own, byte, offset); rival.time)
      report_race(m, own, rival, offset);
    const Access earlier[] = {byte.write, byte.reads[0], byte.reads[1]};
    for (int i = 0; transfer.map && i < 3; ++i) require_fence(m, own, earlier[i], offset);
    byte = {own};
  });
}

// Other threads see a copy only after a barrier that follows the wait.
void land_copy(Machine& m, const void* shared, int bytes) {
  each_byte(m, shared, bytes, [&](Shadow& byte, uint32_t) {
    byte.write.in_flight = false;
    byte.write.time = m.sanitizer->clock;
  });
}

void start_async_read(Machine& m, Access own, const char* shared, int bytes) {
  each_byte(m, shared, bytes, [&](Shadow& byte, uint32_t offset) {
    check_read(m, own, byte, offset);
    require_fence(m, own, byte.write, offset);
  });
}

void end_async_read(Machine& m, Access own, uint32_t start, const char* shared, int bytes) {
  each_byte(m, shared, bytes, [&](Shadow& byte, uint32_t offset) {
    if (byte.write.time >= start) {
      report(m, kRace, m.lane->id, own.site, byte.write.site,
             "reads byte %u of shared memory by TMA or wgmma, which is overwritten before the wait for that",
             offset);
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
