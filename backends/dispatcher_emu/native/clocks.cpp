// Vector clocks, for the order that barriers in shared memory, named barriers, fences and atomics make. A
// clock has three runs of times: for each lane, before which its accesses are ordered; for each lane again,
// before which a proxy fence has covered them too; and for each mbarrier, before which its transfers have
// landed. The last time is the horizon: what earlier clusters published before it is ordered too.
//
// Most lanes know the same, so they share one clock, which then never changes. Null knows nothing.
#include <string.h>

#include "shadow.h"

namespace emu {

struct Clock {
  Clock* next_free;
  uint64_t serial;
  int users;
  uint32_t* times() { return reinterpret_cast<uint32_t*>(this + 1); }
};

namespace {

int clock_width(const Machine& m) { return 2 * m.lane_count + kBarriersPerBlock * m.job.cluster + 1; }

size_t clock_bytes(const Machine& m) { return sizeof(Clock) + clock_width(m) * sizeof(uint32_t); }

void assign(Machine& m, Clock*& place, Clock* clock) {
  if (clock) ++clock->users;
  if (place && --place->users == 0) {
    place->next_free = m.sanitizer->clocks.free;
    m.sanitizer->clocks.free = place;
  }
  place = clock;
}

// Gives the times of the clock at `place`, which no one else uses from now on.
uint32_t* modify(Machine& m, Clock*& place) {
  Clocks& all = m.sanitizer->clocks;
  if (!place || place->users > 1) {
    Clock* copy = all.free ? all.free : reinterpret_cast<Clock*>(all.memory + all.made++ * clock_bytes(m));
    if (all.free) all.free = copy->next_free;
    place ? memcpy(copy, place, clock_bytes(m)) : memset(copy, 0, clock_bytes(m));
    copy->users = 0;
    assign(m, place, copy);
  }
  place->serial = ++all.serial;
  return place->times();
}

void raise_to(uint32_t* times, const uint32_t* others, int count) {
  for (int i = 0; i < count; ++i) times[i] = times[i] < others[i] ? others[i] : times[i];
}

// The lanes of a wave ask for the same join one after another.
void join(Machine& m, Clock*& place, Clock* other) {
  if (!other || other == place) return;
  if (!place) return assign(m, place, other);
  Clocks& all = m.sanitizer->clocks;
  if (place->serial == all.joined[0] && other->serial == all.joined[1]) return assign(m, place, all.join);
  all.joined[0] = place->serial;
  all.joined[1] = other->serial;
  raise_to(modify(m, place), other->times(), clock_width(m));
  assign(m, all.join, place);
}

// Adds what the running lane knows without a clock: its own accesses, and those behind its barriers.
void add_own_order(Machine& m, uint32_t* times) {
  Sanitizer& s = *m.sanitizer;
  const int own = m.lane->index, first = own - m.lane->id, size = m.job.wave_size;
  const auto raise = [&](int from, int count, uint32_t time) {
    for (int i = from; i < from + count; ++i) times[i] = times[i] < time ? time : times[i];
  };
  raise(first, m.job.threads, s.block_barriers[m.rank]);
  raise(own & -size, size, s.wave_barriers[own / size]);
  times[own] = ++s.clock;
}

}  // namespace

size_t bytes_for_clocks(const Machine& m) {
  const size_t barriers = (kBarriersPerBlock + kNamedBarriers) * m.job.cluster + 1;
  return (m.lane_count + 2 * barriers + kFlags + 6) * clock_bytes(m);
}

void forget_clocks(Machine& m) {
  Clocks& all = m.sanitizer->clocks;
  if (!all.made) return;
  memset(all.of_lane, 0, m.lane_count * sizeof(Clock*));
  for (auto& flag : all.flags) flag.clock = nullptr;
  all.free = all.join = all.fenced[0] = all.fenced[1] = nullptr;
  all.made = 0;
}

void release(Machine& m, Clock*& place) {
  settle_watches(m);
  uint32_t* times = modify(m, place);
  if (Clock* own = m.sanitizer->clocks.of_lane[m.lane->index]) raise_to(times, own->times(), clock_width(m));
  add_own_order(m, times);
}

void acquire(Machine& m, Clock* clock) {
  settle_watches(m);
  join(m, m.sanitizer->clocks.of_lane[m.lane->index], clock);
}

void complete_clocks(Machine& m, Barrier& barrier) {
  if (barrier.address) {
    modify(m, barrier.released)[2 * m.lane_count + (&barrier - m.cluster.barriers)] = ++m.sanitizer->clock;
  }
  assign(m, barrier.completed, barrier.released);
}

void drop_clocks(Machine& m, Barrier& barrier) {
  assign(m, barrier.released, nullptr);
  assign(m, barrier.completed, nullptr);
}

void share_clocks(Machine& m, const Lane* lanes, int count) {
  Clocks& all = m.sanitizer->clocks;
  if (!all.made) return;
  Clock **own = all.of_lane + lanes->index, *common = nullptr;
  for (int i = 0; i < count; ++i) {
    if (!i || own[i] != own[i - 1]) join(m, common, own[i]);
  }
  for (int i = 0; i < count; ++i) assign(m, own[i], common);
  assign(m, common, nullptr);
}

bool covers(const Machine& m, Clock* clock, Access access, bool fenced) {
  if (!clock) return false;
  if (access.time < m.sanitizer->cluster_start)
    return access.time < clock->times()[clock_width(m) - 1] && was_published(m, access);
  if (access.kind == Access::kTransfer) return access.time < clock->times()[2 * m.lane_count + access.lane];
  const uint32_t* times = clock->times() + fenced * m.lane_count;
  const int count = access.is_of_wave() ? m.job.wave_size : 1, first = access.lane & -count;
  for (int i = first; i < first + count; ++i) {
    if (access.time < times[i]) return true;
  }
  return false;
}

// An access is ordered by a fence and an atomic store that both follow it, and an atomic load of that place.
void fence(bool whole_device) {
  Machine& m = *running;
  if (!m.sanitizer) return;
  Clocks& all = m.sanitizer->clocks;
  for (int scope = 0; scope <= whole_device; ++scope) release(m, all.fenced[scope]);
}

void release_flag(Machine& m, const void* address) {
  Clocks& all = m.sanitizer->clocks;
  if (!all.fenced[0]) return;
  Clock* known = nullptr;
  release(m, known);
  const auto pass_on = [&](uint32_t* times, Clock* fenced, int count) {
    for (int i = 0; i < count; ++i) {
      const uint32_t own = known->times()[i], covered = fenced->times()[i],
                     both = own < covered ? own : covered;
      times[i] = times[i] < both ? both : times[i];
    }
  };
  auto& flag = all.flags[uintptr_t(address) / 4 % kFlags];
  pass_on(modify(m, flag.clock), all.fenced[0], clock_width(m));
  if (all.fenced[1]) pass_on(published_times(m), all.fenced[1], m.lane_count);
  assign(m, known, nullptr);
  flag.time = tick(m);
}

void acquire_flag(Machine& m, const void* address) {
  Clocks& all = m.sanitizer->clocks;
  const auto& flag = all.flags[uintptr_t(address) / 4 % kFlags];
  if (!flag.time) return;
  acquire(m, flag.clock);
  if (!is_shared(m, address))
    raise_to(modify(m, all.of_lane[m.lane->index]) + clock_width(m) - 1, &flag.time, 1);
}

// The fence may stand anywhere between the two accesses, so it covers all that its lane knows of.
void fence_proxy() {
  Machine& m = *running;
  if (!m.sanitizer) return;
  settle_watches(m);
  uint32_t* times = modify(m, m.sanitizer->clocks.of_lane[m.lane->index]);
  raise_to(times + m.lane_count, times, m.lane_count);
  add_own_order(m, times + m.lane_count);
}

}  // namespace emu
