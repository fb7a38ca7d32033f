// Barriers that only some threads wait at: mbarriers, named barriers and the cluster's. Also the pool of
// registers. Transfers land only when a thread waits for the phase that they complete.
#include <stdio.h>
#include <string.h>

#include "sanitizer.h"

namespace emu {
namespace {

constexpr int kMaxCount = (1 << 20) - 1;  // Of an mbarrier's arrivals, and of its bytes.
constexpr int kWarpgroup = 128, kBlockRegisters = 64 << 10;
// Shared memory holds an mbarrier's number, plus this.
constexpr uint64_t kBarrierMark = 0x6d62617272000000;

Cluster& used_cluster(Machine& m) {
  m.cluster.is_used = true;
  return m.cluster;
}

Barrier* find_barrier(Machine& m, const char* address) {
  uint64_t number;
  memcpy(&number, address, sizeof number);
  number -= kBarrierMark;
  Barrier* barriers = m.cluster.barriers;
  return number < uint64_t(m.cluster.barrier_count) && barriers[number].address == address ? barriers + number
                                                                                           : nullptr;
}

// A thread that waits by parity misses its phase if the next one ends too.
void check_passes(Machine& m, Barrier& barrier) {
  const int first = rank_of(m, barrier.address) * m.block_lanes;
  for (int wave = 0; wave * m.job.wave_size < m.job.threads; ++wave) {
    auto& pass = barrier.passes[wave];
    const Access wait = {pass.time, 0, uint32_t(first + wave * m.job.wave_size), Access::kOfWave};
    if (pass.time && !covers(m, barrier.released, wait)) {
      report(m, kRace, m.lane->id, m.sanitizer->waits_at[m.lane->index], pass.site,
             "ends phase %u of the barrier at byte %u of shared memory, while wave %d may still wait for the "
             "phase before, and would miss it",
             barrier.phase, offset_of(m, barrier.address), wave);
    }
    pass.time = 0;
  }
}

void complete(Machine& m, Barrier& barrier) {
  if (m.sanitizer) {
    if (barrier.address) check_passes(m, barrier);
    complete_clocks(m, barrier);
  }
  ++barrier.phase;
  ++barrier.version;
  barrier.missing = barrier.arrivals;
}

void count_arrival(Machine& m, Barrier& barrier, bool orders_memory) {
  if (m.sanitizer && orders_memory) release(m, barrier.released);
  if (--barrier.missing) return;
  barrier.expected_bytes ? void(++barrier.version) : complete(m, barrier);
}

void await_phase(Machine& m, Barrier& barrier, uint32_t phase) {
  while (barrier.phase == phase) block_on(m, barrier.version, &barrier);
}

// Hardware counts whole waves at these.
void arrive_by_name(Machine& m, Caller caller, int id, int threads, bool waits, bool orders_memory) {
  meet(m, State::kNamedBarrier, caller);
  Barrier& barrier = used_cluster(m).blocks[m.rank].named[id];
  if (barrier.missing == barrier.arrivals) barrier.missing = barrier.arrivals = threads;
  if (barrier.arrivals != threads) {
    report(m, kDivergence, m.lane->id, site_of(m, caller), 0,
           "counts %d threads at named barrier %d, where others count %d", threads, id, barrier.arrivals);
  }
  const uint32_t phase = barrier.phase;
  count_arrival(m, barrier, orders_memory);
  if (!waits) return;
  await_phase(m, barrier, phase);
  if (m.sanitizer && orders_memory) acquire(m, barrier.completed);
}

void land_transfers(Machine& m, Caller caller, Barrier& barrier) {
  if (barrier.started_bytes > barrier.expected_bytes) {
    report(m, kRace, m.lane->id, site_of(m, caller), barrier.transfers.last->site,
           "waits at the barrier at byte %u of shared memory, which expects %d bytes, but %d are under way",
           offset_of(m, barrier.address), barrier.expected_bytes, barrier.started_bytes);
  }
  if (m.sanitizer) settle_watches(m);
  while (barrier.transfers.first) land(m, barrier.transfers);
  barrier.expected_bytes = barrier.started_bytes = 0;
  complete(m, barrier);
}

bool is_of_warpgroup(const Machine& m, const Lane& lane) {
  return lane.awaited == &m.cluster.blocks[lane.index / m.block_lanes].named[16 + lane.id / kWarpgroup];
}

// Higher for a wait that is more likely the cause of a deadlock than its effect.
int telling(const Machine& m, const Lane& lane) {
  if (lane.state != State::kBlocked) return 0;
  if (!lane.awaited) return 4;
  if (is_of_warpgroup(m, lane)) return 3;
  return lane.awaited->address && !lane.awaited->missing ? 2 : 1;
}

}  // namespace

Barrier& barrier_at(Machine& m, Caller caller, const void* own_address, int rank) {
  require_in_shared(m, caller, own_address, 8, 8, "a barrier");
  const uint32_t offset = offset_of(m, own_address);
  Barrier* barrier = find_barrier(m, shared_of(m, rank) + offset);
  if (!barrier) {
    report(m, kUnwritten, m.lane->id, site_of(m, caller), 0,
           "uses byte %u of block %d's shared memory as a barrier, but none is initialised there", offset,
           m.block[0] - m.rank + rank);
  }
  if (!m.sanitizer) return *barrier;
  m.sanitizer->waits_at[m.lane->index] = site_of(m, caller);
  const bool is_published = barrier->published_by && barrier->published_by <= m.lane->work->counts.awaited;
  if (!is_published && !is_ordered(m, {barrier->init_time, 0, uint32_t(barrier->init_lane)})) {
    report(m, kRace, m.lane->id, site_of(m, caller), barrier->init_site,
           "uses the barrier at byte %u of block %d's shared memory, but nothing orders its initialisation "
           "before that",
           offset, m.block[0] - m.rank + rank);
  }
  return *barrier;
}

void init_barrier(void* address, int arrivals) {
  Machine& m = *running;
  Cluster& cluster = used_cluster(m);
  require_in_shared(m, KD_CALLER, address, 8, 8, "a barrier");
  if (arrivals < 1 || arrivals > kMaxCount) {
    fail(m, "thread %d: a barrier counts 1 to %d arrivals, but got %d", m.lane->id, kMaxCount, arrivals);
  }
  Barrier* barrier = find_barrier(m, static_cast<char*>(address));
  if (barrier) {
    require_landed(m, *barrier, "initialises anew");
    if (m.sanitizer) drop_clocks(m, *barrier);
  } else if (cluster.barrier_count == kBarriersPerBlock * m.job.cluster) {
    fail(m, "the emulator follows %d barriers in shared memory for each block at most", kBarriersPerBlock);
  } else {
    barrier = &cluster.barriers[cluster.barrier_count++];
  }
  if (m.sanitizer) check_access(m, KD_CALLER, address, 8, Touch::kWrite);
  *barrier = {0, 0, arrivals, arrivals};
  barrier->address = static_cast<char*>(address);
  barrier->init_lane = m.lane->index;
  barrier->init_site = site_of(m, KD_CALLER);
  barrier->init_time = m.sanitizer ? m.sanitizer->clock : 0;
  const uint64_t word = kBarrierMark + (barrier - cluster.barriers);
  memcpy(address, &word, sizeof word);
}

void publish_barriers() {
  Machine& m = *running;
  for (int i = 0; i < m.cluster.barrier_count; ++i) {
    Barrier& barrier = m.cluster.barriers[i];
    if (barrier.init_lane == m.lane->index && !barrier.published_by)
      barrier.published_by = m.lane->work->counts.announced + 1;
  }
}

void arrive(void* address, int bytes) {
  Machine& m = *running;
  Barrier& barrier = barrier_at(m, KD_CALLER, address, m.rank);
  if (bytes < 0 || bytes > kMaxCount - barrier.expected_bytes) {
    fail(m, "thread %d: a barrier expects 0 to %d bytes, but got %d more", m.lane->id, kMaxCount, bytes);
  }
  if (!barrier.missing) {
    report(
        m, kRace, m.lane->id, site_of(m, KD_CALLER), 0,
        "arrives at the barrier at byte %u of shared memory, but phase %u has its %d arrivals, and no thread "
        "has waited for its bytes",
        offset_of(m, address), barrier.phase, barrier.arrivals);
  }
  barrier.expected_bytes += bytes;
  count_arrival(m, barrier, true);
}

void wait_parity(void* address, unsigned parity) {
  Machine& m = *running;
  Barrier& barrier = barrier_at(m, KD_CALLER, address, m.rank);
  if (parity > 1) fail(m, "thread %d: a barrier's parity is 0 or 1, but got %u", m.lane->id, parity);
  while (barrier.phase % 2 == parity) {
    if (barrier.missing || barrier.started_bytes < barrier.expected_bytes) {
      block_on(m, barrier.version, &barrier);
    } else {
      land_transfers(m, KD_CALLER, barrier);
    }
  }
  if (!m.sanitizer) return;
  acquire(m, barrier.completed);
  barrier.passes[m.lane->id / m.job.wave_size] = {m.sanitizer->clock, m.sanitizer->waits_at[m.lane->index]};
}

void named_barrier(int id, int threads, bool waits) {
  Machine& m = *running;
  if (id < 1 || id > 15 || threads < 1 || threads > m.job.threads || threads % m.job.wave_size) {
    fail(m, "thread %d: a named barrier is 1 to 15, and counts whole waves of the block, but got %d and %d",
         m.lane->id, id, threads);
  }
  arrive_by_name(m, KD_CALLER, id, threads, waits, true);
}

void meet_warpgroup(Machine& m, Caller caller) {
  arrive_by_name(m, caller, 16 + m.lane->id / kWarpgroup, kWarpgroup, true, false);
}

// The arrival is relaxed: it orders nothing but the barriers that were published.
void announce_block() {
  Machine& m = *running;
  Barrier& barrier = used_cluster(m).barrier;
  Underway::Counts& own = m.lane->work->counts;
  if (own.announced++ != own.awaited) {
    report(m, kDivergence, m.lane->id, site_of(m, KD_CALLER), 0,
           "arrives at the cluster's barrier twice, with no wait between");
  }
  if (!barrier.arrivals) barrier.missing = barrier.arrivals = m.job.threads * m.job.cluster;
  count_arrival(m, barrier, false);
}

void await_blocks() {
  Machine& m = *running;
  if (m.sanitizer) m.sanitizer->waits_at[m.lane->index] = site_of(m, KD_CALLER);
  await_phase(m, used_cluster(m).barrier, m.lane->work->counts.awaited++);
}

// A block starts with all that its launch bounds allow, and can only hand those around.
void set_registers(int count, bool grows) {
  Machine& m = *running;
  meet_warpgroup(m, KD_CALLER);
  int& own = m.lane->work->counts.registers;
  if (!own) own = kBlockRegisters / m.job.min_blocks / m.job.threads / 8 * 8;
  if (own > 256) own = 256;
  if (grows ? count < own : count > own) {
    fail(m, "thread %d has %d registers, so it cannot %s to %d", m.lane->id, own, grows ? "grow" : "shrink",
         count);
  }
  auto& block = m.cluster.blocks[m.rank];
  while (int(block.free_registers) < count - own) block_on(m, block.free_registers, nullptr);
  block.free_registers -= count - own;
  own = count;
}

void require_landed(Machine& m, const Barrier& barrier, const char* action) {
  if (!barrier.transfers.first) return;
  report(
      m, kRace, m.lane->id, barrier.transfers.first->site, 0,
      "%s while %d bytes are under way to the barrier at byte %u of shared memory; no thread waited for them",
      action, barrier.started_bytes, offset_of(m, barrier.address));
}

void report_deadlock(Machine& m) {
  Lane *lane = m.lanes, *other = nullptr;
  for (Lane* next = m.lanes; next < m.lanes + m.lane_count; ++next) {
    if (telling(m, *next) > telling(m, *lane)) lane = next;
  }
  const auto site = [&](const Lane* of) { return m.sanitizer && of ? m.sanitizer->waits_at[of->index] : 0; };
  for (Lane* next = m.lanes; !other && next < m.lanes + m.lane_count; ++next) {
    if (next->state == State::kBlocked && site(next) != site(lane)) other = next;
  }
  enter(m, *lane);
  char what[160] = "for registers that no warpgroup has given up";
  const Barrier* barrier = lane->awaited;
  if (barrier && barrier->address) {
    snprintf(
        what, sizeof what,
        "for phase %u of the barrier at byte %u of shared memory, which has %d of %d arrivals and %d of %d "
        "bytes",
        barrier->phase, offset_of(m, barrier->address), barrier->arrivals - barrier->missing,
        barrier->arrivals, barrier->started_bytes, barrier->expected_bytes);
  } else if (barrier) {
    const char* name = is_of_warpgroup(m, *lane)       ? "an instruction of its warpgroup"
                       : barrier == &m.cluster.barrier ? "the cluster's barrier"
                                                       : "a named barrier";
    snprintf(what, sizeof what, "at %s, which %d of %d threads have reached", name,
             barrier->arrivals - barrier->missing, barrier->arrivals);
  } else if (lane->watched != &m.cluster.blocks[lane->index / m.block_lanes].free_registers) {
    snprintf(what, sizeof what, "for a turn that no earlier block has passed on");
  }
  report(m, kDeadlock, lane->id, site(lane), site(other), "waits %s, and no thread can go on", what);
}

}  // namespace emu
