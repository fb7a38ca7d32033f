// Uses each thing that a kernel may ask of a backend, and writes what it saw.
// Constants: kWords (of shared memory), kRecord (words that each thread writes).
#include "arch/arch.h"

KD_KERNEL(probe) {
  using namespace kd;
  const int block = (block_z() * p.grid_y + block_y()) * grid_x() + block_x();
  const int thread = thread_id(), index = block * kThreads + thread;

  // The far end of shared memory, which is there only if the launch asked for all of it.
  u32* shared = reinterpret_cast<u32*>(shared_memory()) + kWords - kThreads;
  shared[thread] = p.input[index];
  sync_block();

  u32* record = p.output + index * kRecord;
  record[0] = shared[kThreads - 1 - thread];
  record[1] = wave_reduce(p.input[index], [](u32 a, u32 b) { return a + b; });
  record[2] = shuffle(p.input[index], (lane_id() + 1) % kWaveSize);
  record[3] = u32(p.wide >> 32) ^ u32(p.wide);
  record[4] = bit_cast<u32>(p.real * float(p.precise));
  record[5] = u32(p.list[thread % 3] + p.divisor.divide(index));
  record[6] += 1;
}
