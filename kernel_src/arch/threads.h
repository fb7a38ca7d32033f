// Where a thread is in the grid, and how a block meets. Blocks are one-dimensional.
#pragma once

#include "arch/types.h"

namespace kd {

constexpr int kWaveSize = KD_WAVE_SIZE;

#if KD_EMULATED
KD_DEVICE int thread_id() { return emu::thread_id(); }
KD_DEVICE int block_x() { return emu::block_id(0); }
KD_DEVICE int block_y() { return emu::block_id(1); }
KD_DEVICE int block_z() { return emu::block_id(2); }
KD_DEVICE int grid_x() { return emu::grid_size(0); }
KD_DEVICE int grid_y() { return emu::grid_size(1); }
KD_DEVICE int grid_z() { return emu::grid_size(2); }
KD_DEVICE int uniform(int x) { return x; }
KD_DEVICE void sync_block() { emu::sync_block(); }
KD_DEVICE void sync_wave() { emu::sync_wave(); }

#elif KD_NVIDIA
KD_DEVICE int thread_id() { return threadIdx.x; }
KD_DEVICE int block_x() { return blockIdx.x; }
KD_DEVICE int block_y() { return blockIdx.y; }
KD_DEVICE int block_z() { return blockIdx.z; }
KD_DEVICE int grid_x() { return gridDim.x; }
KD_DEVICE int grid_y() { return gridDim.y; }
KD_DEVICE int grid_z() { return gridDim.z; }
// Tells the compiler that all lanes hold this value, so it can live in a scalar register.
KD_DEVICE int uniform(int x) { return __shfl_sync(0xffffffffu, x, 0); }
KD_DEVICE void sync_block() { __syncthreads(); }
KD_DEVICE void sync_wave() { __syncwarp(); }

#else
KD_DEVICE int thread_id() { return __builtin_amdgcn_workitem_id_x(); }
KD_DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
KD_DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
KD_DEVICE int block_z() { return __builtin_amdgcn_workgroup_id_z(); }
KD_DEVICE int grid_x() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }
KD_DEVICE int grid_y() { return __builtin_amdgcn_grid_size_y(); }
KD_DEVICE int grid_z() { return __builtin_amdgcn_grid_size_z(); }
KD_DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }

// The waits that a fence asks for are "soft": LLVM deletes those that it finds needless. At the top of a loop
// it decides that before it has seen the writes at the bottom. These are the same waits, and they stay.
KD_DEVICE void await_own_accesses() {
#if KD_CDNA
  __builtin_amdgcn_s_waitcnt(
      0xc07f);  // lgkmcnt(0). A block has one cache, which keeps global accesses in order.
#elif KD_RDNA <= 3
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)\n\ts_waitcnt_vscnt null, 0");
#else
  asm volatile("s_wait_loadcnt_dscnt 0\n\ts_wait_storecnt 0");
#endif
}

KD_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  await_own_accesses();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KD_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#endif

// For launches with `early_start`: waits until the launch ahead has ended and its writes are visible.
KD_DEVICE void await_previous_launch() {
#if KD_SM >= 90 && !KD_EMULATED
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets a following launch with `early_start` take free resources, once every block has got here.
KD_DEVICE void allow_next_launch() {
#if KD_SM >= 90 && !KD_EMULATED
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KD_DEVICE int lane_id() { return u32(thread_id()) % kWaveSize; }
KD_DEVICE int wave_id() { return u32(thread_id()) / kWaveSize; }

}  // namespace kd
