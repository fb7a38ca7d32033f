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

void begin_block(Machine& m) {
  memset(m.shared, kPoison, m.job.shared_bytes);
  for (int i = 0; i < m.job.threads; ++i) m.lanes[i].state = State::kUnstarted;
}

bool next_block(Machine& m) {
  for (int axis = 0; axis < 3; ++axis) {
    if (++m.block[axis] < m.job.grid[axis]) return true;
    m.block[axis] = 0;
  }
  return false;
}

// Readies the lanes that wait, and gives the first of them.
Lane* release(Lane* lanes, int count) {
  Lane* first = nullptr;
  for (int i = count - 1; i >= 0; --i) {
    if (lanes[i].state == State::kReturned) continue;
    lanes[i].state = State::kReady;
    first = &lanes[i];
  }
  return first;
}

// No lane of this wave can run. Gives null if it is over, or waits for the block.
Lane* meet_wave(Machine& m, Lane* wave, int lanes) {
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
  return release(wave, lanes);
}

// As on both vendors' hardware, a barrier does not wait for lanes that have returned.
Lane* meet_block(Machine& m) {
  if (m.sanitizer) check_meeting(m, m.lanes, m.job.threads, true);
  if (Lane* first = release(m.lanes, m.job.threads)) return first;
  if (!next_block(m)) leave(m, kFinished);
  m.first_stack = (static_cast<char*>(__builtin_frame_address(0)) - m.stacks) / kStackBytes;
  begin_block(m);
  return m.lanes;
}

__attribute__((noinline)) Lane* search(Machine& m) {
  const int size = m.job.wave_size, threads = m.job.threads;
  for (int from = m.lane->id + 1, first = m.lane->id & -size; first < threads; from = first += size) {
    const int end = first + size < threads ? first + size : threads;
    for (int i = from; i < end; ++i) {
      if (m.lanes[i].state <= State::kReady) return &m.lanes[i];
    }
    pause_if_due(m);
    if (Lane* lane = meet_wave(m, m.lanes + first, end - first)) return lane;
  }
  return meet_block(m);
}

Lane* next_lane(Machine& m) {
  if (m.sanitizer) end_turn(m);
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
    lane.state = State::kReady;
    lane.first_copy = lane.end_copy = lane.open_group = 0;
    m.job.kernel(m.params);
    lane.state = State::kReturned;
    m.lane = next_lane(m);
    if (m.lane->state != State::kUnstarted) lane.fiber.switch_to(m.lane->fiber);
  }
}

void prepare(Machine& m, Fiber& fiber, int lane) {
  const int id = lane == m.first_stack ? 0 : lane;
  // Stacks that all ended at the same offset in a page would compete for the same cache sets.
  fiber.prepare(m.stacks + id * kStackBytes, kStackBytes - id % 64 * 192, run_lanes);
}

char* reserve(size_t bytes, int protection) {
  void* memory = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<char*>(memory);
}

bool open_up(char* memory, size_t bytes) { return mprotect(memory, bytes, PROT_READ | PROT_WRITE) == 0; }

}  // namespace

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
  if (&next == &lane) return;
  m.lane = &next;
  if (next.state == State::kUnstarted) prepare(m, next.fiber, next.id);
  lane.fiber.switch_to(next.fiber);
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
  constexpr size_t kBytes = kMachineBytes + 2 * kSharedGuard + kMaxShared + kMaxThreads * kStackBytes;
  char* memory = reserve(kBytes, PROT_NONE);
  if (!memory) return nullptr;
  char* shared = memory + kMachineBytes + kSharedGuard;
  if (!open_up(memory, kMachineBytes) || !open_up(shared, kMaxShared)) {
    munmap(memory, kBytes);
    return nullptr;
  }
  Machine* m = reinterpret_cast<Machine*>(memory);
  m->shared = shared;
  m->stacks = shared + kMaxShared + kSharedGuard;
  for (int i = 0; i < kMaxThreads; ++i) m->lanes[i].id = i;
  return m;
}

// Runs the launch for one more slice of time.
KD_EXPORT Status kd_emu_resume(Machine* m, bool is_main_thread) {
  m->pause_at = now() + kSliceSeconds;
  run_guarded(*m, is_main_thread);
  return m->status;
}

// Sets up a launch, as paused. It is sanitized unless `inspection` is null.
KD_EXPORT Status kd_emu_launch(Machine* m, const Job* job, const void* params, size_t params_bytes,
                               Inspection* inspection) {
  // The lowest page of each stack stays closed, to catch an overflow.
  for (; m->usable_stacks < job->threads; ++m->usable_stacks) {
    const size_t page = sysconf(_SC_PAGESIZE);
    if (!open_up(m->stacks + m->usable_stacks * kStackBytes + page, kStackBytes - page)) {
      snprintf(m->message, sizeof m->message, "out of memory for the stacks of %d threads", job->threads);
      return kFailed;
    }
  }
  m->job = *job;
  memcpy(m->params, params, m->params_bytes = params_bytes);
  m->sanitizer = nullptr;
  if (inspection) {
    if (!m->sanitizer_memory) {
      m->sanitizer_memory = reinterpret_cast<Sanitizer*>(reserve(sizeof(Sanitizer), PROT_READ | PROT_WRITE));
    }
    if (!m->sanitizer_memory) {
      snprintf(m->message, sizeof m->message, "out of memory for the sanitizer");
      return kFailed;
    }
    m->sanitizer = m->sanitizer_memory;
    begin_inspection(*m, inspection);
  }
  m->block[0] = m->block[1] = m->block[2] = m->first_stack = 0;
  m->lane = m->lanes;
  begin_block(*m);
  prepare(*m, m->paused, 0);
  return kPaused;
}

KD_EXPORT const char* kd_emu_message(const Machine* m) { return m->message; }

}  // namespace emu
