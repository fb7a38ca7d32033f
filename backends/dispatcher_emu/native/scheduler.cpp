// Decides which lane runs. A wave runs as far as it can, lane by lane, before the next wave starts: the order
// in which a missing barrier does the most harm.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "sanitizer.h"

namespace emu {
namespace {

// Python handles signals only between calls, so a launch returns to it this often.
constexpr double kSliceSeconds = 0.05;
constexpr int kStepsPerClock = 64;

double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void pause_if_due(Machine& m) {
  if (++m.steps % kStepsPerClock == 0 && now() > m.pause_at) leave(m, kPaused);
}

void begin_cluster(Machine& m) {
  for (int rank = 0; rank < m.job.cluster; ++rank) {
    memset(shared_of(m, rank), kPoison, m.job.shared_bytes);
    for (int i = 0; i < m.job.threads; ++i) m.lanes[rank * m.block_lanes + i].state = State::kUnstarted;
  }
  m.live_lanes = m.job.threads * m.job.cluster;
  if (m.cluster.is_used) memset(&m.cluster, 0, offsetof(Cluster, barriers));
  if (m.sanitizer) begin_cluster_inspection(m);
}

// All lanes have returned.
Lane* next_cluster(Machine& m) {
  for (int i = 0; i < m.cluster.barrier_count; ++i) require_landed(m, m.cluster.barriers[i], "ends");
  enter(m, *m.lanes);
  m.block[0] += m.job.cluster;
  for (int axis = 0; m.block[axis] == m.job.grid[axis]; ++m.block[++axis]) {
    if (axis == 2) check_narrow_masks(m), leave(m, kFinished);
    m.block[axis] = 0;
  }
  m.first_stack = (static_cast<char*>(__builtin_frame_address(0)) - m.stacks.memory) / kStackBytes;
  begin_cluster(m);
  return m.lanes;
}

// Readies the lanes that wait, and gives the first of them.
Lane* resume(Lane* lanes, int count) {
  Lane* first = nullptr;
  for (int i = count - 1; i >= 0; --i) {
    if (lanes[i].state == State::kReturned) continue;
    lanes[i].state = State::kReady;
    first = &lanes[i];
  }
  return first;
}

// Gives a lane of this wave that can run, if need be after the operation in which all of them wait.
Lane* advance_wave(Machine& m, Lane* wave, int lanes) {
  Lane* next = nullptr;
  bool is_blocked = false, is_masked = false;
  for (Lane* lane = wave + lanes - 1; lane >= wave; --lane) {
    if (lane->state == State::kBlocked && *lane->watched != lane->seen) lane->state = State::kReady;
    if (lane->state <= State::kReady) next = lane;
    is_blocked |= lane->state == State::kBlocked;
    is_masked |= lane->state == State::kAmong;
  }
  if (next) return next;
  pause_if_due(m);
  if (m.sanitizer) count_conflicts(m);
  if (is_blocked) return nullptr;
  if (is_masked) return advance_masked(m, wave, lanes);
  if (m.sanitizer) check_meeting(m, wave, lanes, false);
  const Lane* leader = nullptr;
  for (const Lane* lane = wave; lane < wave + lanes; ++lane) {
    if (lane->state == State::kReturned) continue;
    if (!leader) leader = lane;
    if (lane->state != leader->state) {
      fail(m, "deadlock: thread %d waits in %s, and thread %d of the same wave in %s", leader->id,
           describe(leader->state), lane->id, describe(lane->state));
    }
  }
  if (!leader || leader->state == State::kSyncBlock) return nullptr;
  execute(m, leader->state, wave, lanes);
  return resume(wave, lanes);
}

// As on both vendors' hardware, a barrier does not wait for lanes that have returned.
Lane* meet_block(Machine& m, Lane* block) {
  for (const Lane* lane = block; lane < block + m.job.threads; ++lane) {
    if (lane->state != State::kSyncBlock && lane->state != State::kReturned) return nullptr;
  }
  if (m.sanitizer) check_meeting(m, block, m.job.threads, true);
  return resume(block, m.job.threads);
}

// Goes once round the cluster's waves, from that of the running lane.
__attribute__((noinline)) Lane* search(Machine& m) {
  const int size = m.job.wave_size;
  for (int first = m.lane->index & -size, left = m.lane_count; left; left -= size) {
    Lane* wave = m.lanes + first;
    const int rest = m.job.threads - wave->id;
    if (Lane* lane = advance_wave(m, wave, rest < size ? rest : size)) return lane;
    if (!m.live_lanes) return next_cluster(m);
    if (Lane* lane = rest <= size ? meet_block(m, wave - wave->id) : nullptr) return lane;
    first = first + size < m.lane_count ? first + size : 0;
    enter(m, m.lanes[first]);
  }
  report_deadlock(m);
}

Lane* next_lane(Machine& m) {
  if (m.sanitizer) {
    settle_watches(m);
    ++m.sanitizer->turn;
  }
  Lane* next = m.lane + 1;
  const int id = m.lane->id + 1;
  return id & (m.job.wave_size - 1) && id < m.job.threads && next->state <= State::kReady ? next : search(m);
}

// A lane that returns hands its stack to the next if that has not started, so a kernel in which lanes never
// meet costs no switch at all.
[[noreturn]] void run_lanes() {
  Machine& m = *running;
  m.in_fiber = true;
  for (;;) {
    Lane& lane = *m.lane;
    Underway work;
    lane.state = State::kReady;
    lane.work = &work;
    m.job.kernel(m.params);
    if (const Transfer* store = work.counts.stores.first) {
      report(m, kRace, lane.id, store->site, 0, "ends, but has not waited for its TMA store");
    }
    lane.state = State::kReturned;
    --m.live_lanes;
    m.lane = next_lane(m);
    if (m.lane->state != State::kUnstarted) lane.fiber.switch_to(m.lane->fiber);
  }
}

void prepare(Machine& m, Fiber& fiber, int lane) {
  const int id = lane == m.first_stack ? 0 : lane;
  // Stacks that all ended at the same offset in a page would compete for the same cache sets.
  fiber.prepare(m.stacks.memory + id * kStackBytes, kStackBytes - id % 64 * 192, run_lanes);
}

bool open_up(char* memory, size_t bytes) { return mprotect(memory, bytes, PROT_READ | PROT_WRITE) == 0; }

// What it held is lost if it has to grow.
bool ensure(Reserve& space, size_t bytes, int protection) {
  if (bytes <= space.bytes) return true;
  if (space.memory) munmap(space.memory, space.bytes);
  space.memory = reserve(bytes, protection);
  space.bytes = space.memory ? bytes : 0;
  return space.memory;
}

// The lowest page of each stack stays closed, to catch an overflow.
bool ensure_stacks(Machine& m) {
  const size_t page = sysconf(_SC_PAGESIZE), bytes = m.lane_count * kStackBytes;
  if (bytes > m.stacks.bytes) m.usable_stacks = 0;
  if (!ensure(m.stacks, bytes, PROT_NONE)) return false;
  for (; m.usable_stacks < m.lane_count; ++m.usable_stacks) {
    if (!open_up(m.stacks.memory + m.usable_stacks * kStackBytes + page, kStackBytes - page)) return false;
  }
  return true;
}

bool ensure_sanitizer(Machine& m) {
  constexpr int kOpen = PROT_READ | PROT_WRITE;
  if (!ensure(m.sanitizer_memory, sizeof(Sanitizer), kOpen)) return false;
  m.sanitizer = reinterpret_cast<Sanitizer*>(m.sanitizer_memory.memory);
  return ensure(m.clocks, bytes_for_clocks(m), kOpen);
}

}  // namespace

char* reserve(size_t bytes, int protection) {
  void* memory = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<char*>(memory);
}

const char* describe(State state) {
  switch (state) {
    case State::kSyncBlock:
      return "a block barrier";
    case State::kSyncWave:
      return "a wave barrier";
    case State::kShuffle:
      return "a shuffle";
    case State::kBallot:
      return "a vote";
    case State::kNamedBarrier:
      return "a barrier of several waves";
    case State::kStoreMatrix:
      return "a matrix store";
    case State::kWaitProducts:
      return "a wait for wgmma";
    case State::kLoadMatrix:
      return "a matrix load";
    default:
      return "a matrix instruction";
  }
}

void leave(Machine& m, Status status) {
  m.in_fiber = false;
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  m.status = status;
  m.paused.switch_to(m.host);
  m.in_fiber = true;
}

void wait_in(Machine& m, State state) {
  Lane& lane = *m.lane;
  lane.state = state;
  Lane& next = *next_lane(m);
  m.lane = &next;
  if (&next == &lane) return;
  if (next.state == State::kUnstarted) prepare(m, next.fiber, next.index);
  lane.fiber.switch_to(next.fiber);
}

void block_on(Machine& m, const uint32_t& word, const Barrier* barrier) {
  m.lane->watched = &word;
  m.lane->seen = word;
  m.lane->awaited = barrier;
  wait_in(m, State::kBlocked);
}

void enter(Machine& m, Lane& lane) {
  const int rank = lane.index / m.block_lanes;
  m.lane = &lane;
  m.block[0] += rank - m.rank;
  m.rank = rank;
  m.shared = shared_of(m, rank);
}

void fail(Machine& m, const char* format, ...) {
  const int used =
      snprintf(m.message, sizeof m.message, "block (%d, %d, %d): ", m.block[0], m.block[1], m.block[2]);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(m.message + used, sizeof m.message - used, format, arguments);
  va_end(arguments);
  leave(m, kFailed);
  __builtin_unreachable();
}

// Null if there is no memory. A machine is reused for many launches, and never freed.
KD_EXPORT Machine* kd_emu_create() {
  constexpr size_t kMachineBytes = (sizeof(Machine) / kStackBytes + 1) * kStackBytes;
  constexpr size_t kBytes = kMachineBytes + kSharedGuard + kMaxCluster * kSharedPitch;
  char* memory = reserve(kBytes, PROT_NONE);
  if (!memory) return nullptr;
  char* shared = memory + kMachineBytes + kSharedGuard;
  bool is_open = open_up(memory, kMachineBytes);
  for (int rank = 0; rank < kMaxCluster; ++rank) is_open &= open_up(shared + rank * kSharedPitch, kMaxShared);
  if (!is_open) {
    munmap(memory, kBytes);
    return nullptr;
  }
  Machine* m = reinterpret_cast<Machine*>(memory);
  m->first_shared = shared;
  return m;
}

// Runs the launch for one more slice of time.
KD_EXPORT Status kd_emu_resume(Machine* m, bool is_main_thread) {
  m->pause_at = now() + kSliceSeconds;
  run_guarded(*m, is_main_thread);
  if (m->sanitizer && m->status != kPaused) drop_history(*m->sanitizer);
  return m->status;
}

// Sets up a launch, as paused. It is sanitized unless `inspection` is null.
KD_EXPORT Status kd_emu_launch(Machine* m, const Job* job, const void* params, size_t params_bytes,
                               Inspection* inspection) {
  m->job = *job;
  m->cuda = {};
  memcpy(m->params, params, m->params_bytes = params_bytes);
  m->block_lanes = (job->threads + job->wave_size - 1) & -job->wave_size;
  m->lane_count = m->block_lanes * job->cluster;
  m->sanitizer = nullptr;
  if (!ensure_stacks(*m) || (inspection && !(ensure_sanitizer(*m) && begin_inspection(*m, inspection)))) {
    snprintf(m->message, sizeof m->message, "out of memory for the %s of %d threads",
             m->usable_stacks < m->lane_count ? "stacks" : "sanitizer", m->lane_count);
    return kFailed;
  }
  for (int i = 0; i < m->lane_count; ++i) {
    m->lanes[i].state = State::kReturned;
    m->lanes[i].id = i % m->block_lanes;
    m->lanes[i].index = i;
  }
  m->block[0] = m->block[1] = m->block[2] = m->rank = m->first_stack = 0;
  enter(*m, *m->lanes);
  begin_cluster(*m);
  prepare(*m, m->paused, 0);
  return kPaused;
}

KD_EXPORT const char* kd_emu_message(const Machine* m) { return m->message; }

}  // namespace emu
