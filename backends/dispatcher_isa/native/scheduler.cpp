// Runs the blocks of a launch one after another, and the waves of a block from barrier to barrier.
#include "alu.h"
#include "matrix.h"
#include "memory.h"

namespace isa {
namespace {

void start_wave(Machine& m, Wave& wave) {
  const Job& job = m.job;
  poison(wave.vectors, job.vector_registers * sizeof(Row));
  poison(wave.scratch, job.scratch_bytes * wave.size);
  memcpy(wave.scalars, job.scalars, sizeof(wave.scalars));
  memset(wave.pending, 0, sizeof(wave.pending));
  for (int queue = 0; queue < kQueues; ++queue) wave.issued[queue] = wave.finished[queue] = 0;
  wave.lds_accesses = wave.published = 0;
  wave.direct_loads = wave.landed = wave.published_loads = 0;
  wave.has_signalled = false;
  wave.state = Wave::kRunning;
  wave.step = job.entry;

  const u32 first = wave.id * wave.size,
            lanes = min(wave.size, job.block[0] * job.block[1] * job.block[2] - first);
  const u64 exec = ~u64(0) >> (kLanes - lanes);
  memcpy(wave.scalars + kExec, &exec, sizeof(exec));
  for (u32 lane = 0; lane < lanes; ++lane) {
    const u32 x = (first + lane) % job.block[0], rest = (first + lane) / job.block[0];
    const u32 ids[3] = {x, rest % job.block[1], rest / job.block[1]};
    if (!job.thread_id_registers) {
      wave.vectors[0][lane] = ids[0] | ids[1] << 10 | ids[2] << 20;
    } else {
      for (u32 axis = 0; axis < job.thread_id_registers; ++axis) wave.vectors[axis][lane] = ids[axis];
    }
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (job.block_id_at[axis] >= 0) wave.scalars[job.block_id_at[axis]] = m.block[axis];
  }
  if (job.rdna >= 4) {
    wave.scalars[kTtmp + 7] = m.block[1] | m.block[2] << 16;
    wave.scalars[kTtmp + 8] = wave.id << 25;
    wave.scalars[kTtmp + 9] = m.block[0];
  }
}

void start_block(Machine& m) {
  for (u32 id = 0; id < m.wave_count; ++id) start_wave(m, m.waves[id]);
  poison(m.lds, m.job.lds_bytes);
  forget_published(m);
}

u32 step_at(Machine& m, Wave& wave, u64 address) {
  const u64 offset = address - m.job.code_address;
  if (offset % 4 == 0 && offset / 4 < m.job.code_words && m.job.step_at[offset / 4] >= 0)
    return m.job.step_at[offset / 4];
  fail(m, wave, kOutsideCode, 0, address);
  return wave.step;
}

// Runs one instruction, and gives the next.
u32 execute(Machine& m, Wave& wave) {
  const Step& step = m.job.steps[wave.step];
  // Jumps take one word.
  const auto following = [&] { return m.job.code_address + m.job.offsets[wave.step] + 4; };
  ++m.job.executed[wave.step];
  if (step.kind > kAlu) expect_arrived(m, wave, step);
  switch (step.kind) {
    case kNothing:
      break;
    case kAlu:
      if (indexed_operands(wave, step)) {
        run_alu(m, wave, indexed(m, wave, step), indexed(m, wave, (&step)[1]));
      } else {
        run_alu(m, wave, step, (&step)[1]);
      }
      return wave.step + (step.flags & kPaired ? 2 : 1);
    case kLoad:
    case kStore:
    case kAtomic:
      run_memory(m, wave, step);
      break;
    case kLoadToLds:
      load_to_lds(m, wave, step);
      break;
    case kMatrix:
      run_matrix(m, wave, step);
      break;
    case kWait:
      wait(wave, step.numbers);
      land_loads(m, wave);
      break;
    case kBranch:
      if (!scalar(wave, step.sources[0]) != bool(step.flags & kIfZero)) break;
      return step_at(m, wave, following() + 4 * step.numbers[0]);
    case kCall: {
      const u64 target = step.sources[0].words ? scalar(wave, step.sources[0]) : following(),
                back = following();
      if (step.results[0].words) memcpy(wave.scalars + step.results[0].index, &back, sizeof(back));
      return step_at(m, wave, target);
    }
    case kBarrier:
      if (step.flags & kSignal) wave.has_signalled = true, wave.published = wave.finished[kLdsQueue];
      if (step.flags & kSignal) wave.published_loads = wave.landed;
      if (step.flags & kAwait) wave.state = Wave::kAtBarrier;
      if (!wave.has_signalled) fail(m, wave, kDeadlock);
      break;
    case kEnd:
      wave.state = Wave::kEnded;
      wave.published = wave.issued[kLdsQueue];
      break;
    case kTrap:
      fail(m, wave, kTrapped);
  }
  return wave.step + 1;
}

// With no wave running: opens the barrier, which ended waves do not hold up. False if all have ended.
bool open_barrier(Machine& m) {
  bool any = false;
  for (Wave* wave = m.waves; wave < m.waves + m.wave_count; ++wave) {
    if (wave->state == Wave::kAtBarrier)
      wave->state = Wave::kRunning, wave->has_signalled = false, any = true;
  }
  if (any) forget_published(m);
  return any;
}

bool next_block(Machine& m) {
  for (int axis = 0; axis < 3; ++axis) {
    if (++m.block[axis] < m.job.grid[axis]) return start_block(m), true;
    m.block[axis] = 0;
  }
  return false;
}

// Carves a machine out of `memory`, which is zero and aligned. With null, it only measures.
u64 lay_out(const Job& job, u8* memory) {
  u64 used = 0;
  const auto take = [&](u64 bytes) {
    const u64 first = used;
    used += (bytes + 63) / 64 * 64;
    return u64(memory) + first;
  };
  Machine m = {job};
  take(sizeof(m));
  m.wave_count = (job.block[0] * job.block[1] * job.block[2] + job.wave_size - 1) / job.wave_size;
  m.waves = reinterpret_cast<Wave*>(take(m.wave_count * sizeof(Wave)));
  m.lds = reinterpret_cast<u8*>(take(job.lds_bytes));
  const auto words = [&](u64 count) { return reinterpret_cast<u32*>(take(sizeof(u32) * count)); };
  m.reads = {words(job.lds_bytes), words(job.lds_bytes / 4 + 1)};
  m.writes = {words(job.lds_bytes), words(job.lds_bytes / 4 + 1)};
  for (u32 id = 0; id < m.wave_count; ++id) {
    u8* scratch = reinterpret_cast<u8*>(take(u64(job.scratch_bytes) * job.wave_size));
    if (memory) m.waves[id].id = id, m.waves[id].size = job.wave_size, m.waves[id].scratch = scratch;
  }
  if (memory) memcpy(memory, &m, sizeof(m));
  return used;
}

}  // namespace

#define KD_EXPORT extern "C" __attribute__((visibility("default")))

KD_EXPORT u64 kd_isa_machine_bytes(const Job* job) { return lay_out(*job, nullptr); }

KD_EXPORT void kd_isa_start(Machine* m, const Job* job) {
  lay_out(*job, reinterpret_cast<u8*>(m));
  start_block(*m);
}

// Runs about `budget` instructions. False once the launch is over, with `fault` filled in.
KD_EXPORT bool kd_isa_resume(Machine* machine, i64 budget, Fault* fault) {
  Machine& m = *machine;
  do {
    for (Wave* wave = m.waves; wave < m.waves + m.wave_count; ++wave) {
      while (wave->state == Wave::kRunning) {
        if (--budget < 0) return true;
        wave->step = execute(m, *wave);
        if (m.fault.problem) return *fault = m.fault, false;
      }
    }
  } while (open_barrier(m) || next_block(m));
  return false;
}

}  // namespace isa
