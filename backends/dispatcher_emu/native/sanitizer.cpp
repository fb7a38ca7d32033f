// Call sites, bounds, alignment and divergent barriers. The first fault ends the launch.
#include "sanitizer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

namespace emu {
namespace {

constexpr size_t kSiteKeyBytes = offsetof(Site, instructions);

bool contains(const Region& region, uintptr_t first, size_t size) {
  return first >= region.first && first <= region.end && size <= region.end - first;
}

uintptr_t distance(const Region& region, uintptr_t address) {
  return address < region.first ? region.first - address
         : address < region.end ? 0
                                : address - region.end + 1;
}

Region region_at(const void* first, size_t size, const char* name) {
  return {reinterpret_cast<uintptr_t>(first), reinterpret_cast<uintptr_t>(first) + size, name};
}

Region shared_region(const Machine& m) { return region_at(m.shared, m.job.shared_bytes, "shared memory"); }

bool is_allowed_global(const Machine& m, uintptr_t first, size_t size) {
  const Inspection& inspection = *m.sanitizer->report;
  for (int i = 0; i < inspection.region_count; ++i) {
    if (contains(inspection.regions[i], first, size)) return true;
  }
  if (contains(region_at(m.params, m.params_bytes, ""), first, size) ||
      contains(inspection.image, first, size)) {
    return true;
  }
  return inspection.region_count < 0 && distance(shared_region(m), first) > kSharedGuard;
}

}  // namespace

Region nearest_region(const Machine& m, uintptr_t address) {
  const Inspection& inspection = *m.sanitizer->report;
  Region best = shared_region_near(m, address);
  for (int i = 0; i < inspection.region_count; ++i) {
    if (distance(inspection.regions[i], address) < distance(best, address)) best = inspection.regions[i];
  }
  return best;
}

bool begin_inspection(Machine& m, Inspection* report) {
  Sanitizer& s = *m.sanitizer;
  drop_history(s);  // Of a launch that was interrupted.
  memset(static_cast<void*>(&s), 0, offsetof(Sanitizer, sites));
  for (int rank = 0; rank < m.job.cluster; ++rank)
    memset(s.shadow[rank], 0, m.job.shared_bytes * sizeof(Shadow));
  s.report = report;
  s.clocks.memory = m.clocks.memory;
  s.turn = 1;
  report->sites = s.sites;
  report->site_count = 1;
  return begin_history(m);
}

void begin_cluster_inspection(Machine& m) {
  m.sanitizer->cluster_start = ++m.sanitizer->clock;
  note_cluster(m);
  forget_clocks(m);
}

int intern(Machine& m, const Site& site) {
  Sanitizer& s = *m.sanitizer;
  uint32_t hash = 2 * site.width + site.writes;
  for (int i = 0; i < kMaxFrames && site.frames[i]; ++i) hash = (hash + site.frames[i]) * 0x9e3779b1u;
  for (uint32_t slot = hash >> 16;; ++slot) {
    uint16_t& id = s.site_table[slot % (2 * kMaxSites)];
    if (!id) {
      if (s.report->site_count == kMaxSites)
        fail(m, "the sanitizer tells %d accesses apart at most", kMaxSites);
      id = s.report->site_count++;
      s.sites[id] = {};
      s.cursors[id] = {};
      memcpy(&s.sites[id], &site, kSiteKeyBytes);
    }
    if (!memcmp(&s.sites[id], &site, kSiteKeyBytes)) return id;
  }
}

// Sanitized kernels are built with frame pointers and no inlining, so the frames are the source's calls.
int site_of(Machine& m, Caller caller, int width, bool writes) {
  if (!m.sanitizer) return 0;
  const Region& image = m.sanitizer->report->image;
  Site site = {{}, width, writes};
  for (int i = 0; i < kMaxFrames && contains(image, reinterpret_cast<uintptr_t>(caller.address), 1); ++i) {
    site.frames[i] = reinterpret_cast<uintptr_t>(caller.address) - image.first;
    caller = {caller.frame[1], static_cast<void* const*>(caller.frame[0])};
  }
  return intern(m, site);
}

void report(Machine& m, Fault fault, int thread, int site, int other_site, const char* format, ...) {
  char text[sizeof m.message - 64];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (!m.sanitizer) fail(m, "%sthread %d %s", fault == kDeadlock ? "deadlock: " : "", thread, text);
  Inspection& inspection = *m.sanitizer->report;
  inspection.fault = fault;
  inspection.thread = thread;
  inspection.site = site;
  inspection.other_site = other_site;
  memcpy(inspection.block, m.block, sizeof m.block);
  strcpy(m.message, text);
  leave(m, kFailed);
  __builtin_unreachable();
}

void check_access(Machine& m, Caller caller, const void* address, size_t size, Touch touch) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  if (contains(region_at(m.params, m.params_bytes, ""), first, size) && touch == Touch::kRead) return;
  if (!contains(shared_region_near(m, first), first, size))
    check_global_bounds(m, caller, address, size, touch);
  // The hardware moves 16 bytes at most, and only powers of two.
  for (size_t done = 0, width = 16; done < size; done += width) {
    while (width > size - done) width /= 2;
    touch_bytes(m, site_of(m, caller, width, writes(touch)), static_cast<const char*>(address) + done, width,
                touch);
  }
}

void check_global_bounds(Machine& m, Caller caller, const void* address, size_t size, Touch touch) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  if (!size || (touch < Touch::kMatrixRead && is_allowed_global(m, first, size))) return;
  const Region near = nearest_region(m, first);
  const char* verb = writes(touch) ? "writes" : "reads";
  if (distance(near, first) >> 32) {
    report(m, kOutOfBounds, m.lane->id, site_of(m, caller), 0,
           "%s %zu bytes at address 0x%zx, far from every buffer", verb, size, size_t(first));
  }
  report(m, kOutOfBounds, m.lane->id, site_of(m, caller), 0,
         "%s %zu bytes at offset %lld of %s, which has %zu bytes", verb, size,
         static_cast<long long>(first - near.first), near.name, size_t(near.end - near.first));
}

void check_alignment(Machine& m, Caller caller, const void* address, size_t alignment) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  if (first % alignment == 0) return;
  const Region near =
      is_local(m, address) ? region_at(address, 0, "a local variable") : nearest_region(m, first);
  report(m, kMisaligned, m.lane->id, site_of(m, caller), 0,
         "needs a multiple of %zu bytes, but its address in %s is %zu past one", alignment, near.name,
         size_t(first % alignment));
}

// All of these lanes have returned or wait. They must all wait in one place.
void check_meeting(Machine& m, const Lane* lanes, int count, bool is_block) {
  Sanitizer& s = *m.sanitizer;
  const Lane* leader = lanes;
  while (leader < lanes + count && leader->state == State::kReturned) ++leader;
  const bool is_over = leader == lanes + count;
  for (const Lane* lane = lanes; !is_over && lane < lanes + count; ++lane) {
    const int site = s.waits_at[leader->index];
    if (lane->state == State::kReturned) {
      report(m, kDivergence, leader->id, site, 0, "waits in %s, but thread %d has returned",
             describe(leader->state), lane->id);
    }
    if (s.waits_at[lane->index] != site) {
      report(m, kDivergence, leader->id, site, s.waits_at[lane->index],
             "waits in %s, but thread %d is in %s elsewhere", describe(leader->state), lane->id,
             describe(lane->state));
    }
  }
  // The hardware orders memory only at barriers, not at shuffles or matrix instructions.
  if (is_over || !(is_block || leader->state == State::kSyncWave)) return;
  (is_block ? s.block_barriers[m.rank] : s.wave_barriers[leader->index / m.job.wave_size]) = ++s.clock;
  share_clocks(m, lanes, count);
}

}  // namespace emu
