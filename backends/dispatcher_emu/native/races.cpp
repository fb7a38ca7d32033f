// Races and unwritten reads in shared memory. Two accesses to a byte race if one writes and no barrier lies
// between them, whatever order the emulator happened to run them in.
#include <string.h>

#include "sanitizer.h"

namespace emu {
namespace {

bool is_own_wave(const Machine& m, Access access) { return (access.thread ^ m.lane->id) < m.job.wave_size; }

bool is_behind_barrier(const Machine& m, Access access) {
  const Sanitizer& s = *m.sanitizer;
  if (access.time < s.block_barrier) return true;
  return is_own_wave(m, access) &&
         (access.whole_wave || access.time < s.wave_barriers[m.lane->id / m.job.wave_size]);
}

bool is_ordered(const Machine& m, Access access) {
  return access.thread == m.lane->id || is_behind_barrier(m, access);
}

[[noreturn]] void report_race(Machine& m, Access own, Access other, uint32_t offset) {
  const Site* sites = m.sanitizer->sites;
  const char* verb = sites[own.site].writes ? "writes" : "reads";
  if (other.in_flight) {
    report(m, kRace, own.thread, own.site, other.site,
           "%s byte %u of shared memory, but thread %d has not waited for its asynchronous copy to there",
           verb, offset, other.thread);
  }
  report(m, kRace, own.thread, own.site, other.site,
         "%s byte %u of shared memory, which thread %d %s, with no %s between", verb, offset, other.thread,
         sites[other.site].writes ? "writes" : "reads",
         is_own_wave(m, other) ? "wave or block barrier" : "block barrier");
}

Access access_now(const Machine& m, int site, Touch touch) {
  return {m.sanitizer->clock, uint16_t(site), uint16_t(m.lane->id), touch == Touch::kMatrixRead,
          touch == Touch::kCopy};
}

void read_bytes(Machine& m, Access own, uint32_t first, int size) {
  Sanitizer& s = *m.sanitizer;
  for (uint32_t offset = first; offset < first + size; ++offset) {
    Shadow& byte = s.shadow[offset];
    if (byte.write.time < s.block_start) {
      report(m, kUnwritten, own.thread, own.site, 0,
             "reads byte %u of shared memory, which nothing has written yet; is a barrier missing?", offset);
    }
    if (byte.write.in_flight || !is_ordered(m, byte.write)) report_race(m, own, byte.write, offset);
    if (is_behind_barrier(m, byte.reads[0])) {
      byte.reads[0] = own;
    } else if (byte.reads[0].thread != own.thread && !own.whole_wave) {
      byte.reads[1] = own;
    }
  }
}

// Gives an unordered earlier write, if there is one: that is harmless where both write the same value.
Access write_bytes(Machine& m, Access own, uint32_t first, int size) {
  Sanitizer& s = *m.sanitizer;
  Access rival = {};
  for (uint32_t offset = first; offset < first + size; ++offset) {
    Shadow& byte = s.shadow[offset];
    if (byte.write.in_flight && byte.write.time >= s.block_start) report_race(m, own, byte.write, offset);
    for (Access read : byte.reads) {
      if (!is_ordered(m, read)) report_race(m, own, read, offset);
    }
    if (!is_ordered(m, byte.write)) rival = byte.write;
    byte.write = own;
  }
  return rival;
}

// A hook runs before its access, and g++ gives none to the store of `s[i] += x`. So stores are also found
// afterwards, by their effect.
void settle(Machine& m, const Watch& watch) {
  if (!watch.size || !memcmp(m.shared + watch.offset, watch.before, watch.size)) return;
  Site site = m.sanitizer->sites[watch.site];
  site.writes = true;
  const Access own = access_now(m, intern(m, site), Touch::kWrite);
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

void touch_shared(Machine& m, int site, uint32_t offset, int size, Touch touch) {
  const Access own = access_now(m, site, touch);
  note_banks(m, site, offset);
  if (touch == Touch::kRead || touch == Touch::kMatrixRead) {
    read_bytes(m, own, offset, size);
    if (touch == Touch::kMatrixRead) return;
    drop_watches(m, offset, size);
    return add_watch(m, site, offset, size, {});
  }
  drop_watches(m, offset, size);
  const Access rival = write_bytes(m, own, offset, size);
  if (rival.time && touch == Touch::kCopy) report_race(m, own, rival, offset);
  if (rival.time) add_watch(m, site, offset, size, rival);
}

// Other threads see a copy only after a barrier that follows the wait.
void land_copy(Machine& m, const void* shared) {
  Shadow* bytes = m.sanitizer->shadow + (static_cast<const char*>(shared) - m.shared);
  for (int i = 0; i < 16; ++i) {
    bytes[i].write.in_flight = false;
    bytes[i].write.time = m.sanitizer->clock;
  }
}

void end_turn(Machine& m) {
  Sanitizer& s = *m.sanitizer;
  for (int i = s.watch_count < kWatches ? 0 : s.watch_count - kWatches; i < s.watch_count; ++i) {
    settle(m, s.watches[i % kWatches]);
  }
  s.watch_count = 0;
  ++s.turn;
}

}  // namespace emu
