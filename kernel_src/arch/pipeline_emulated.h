// pipeline.h on the emulator.
#pragma once

#include <emu/hopper.h>

#include "arch/arch.h"

#if !KD_HAS_TMA
#error "this architecture has no TMA, and no barriers that count bytes"
#endif

namespace kd {

struct alignas(8) Barrier {
  u64 state;

  KD_DEVICE void init(int arrivals) { emu::init_barrier(this, arrivals); }
  KD_DEVICE void arrive() { emu::arrive(this, 0); }
  KD_DEVICE void arrive_and_expect(int bytes) { emu::arrive(this, bytes); }
  KD_DEVICE void wait(u32 parity) { emu::wait_parity(this, parity); }
};

KD_DEVICE void publish_barriers() { emu::publish_barriers(); }
KD_DEVICE void finish_shared_accesses() { emu::fence_proxy(); }
KD_DEVICE void store_matrices(void* row, const Vec<u32, 4>& m) { emu::stmatrix(row, m.values); }
KD_DEVICE bool elect_lane() { return emu::elect(); }

KD_DEVICE void prefetch_map(const TensorMap&) {}
KD_DEVICE void prefetch_box(const TensorMap&, int, int, int, int) {}

template <bool kReadOnce = false>
KD_DEVICE void copy_box(void* shared, const TensorMap& map, Barrier& barrier, int i0, int i1, int i2,
                        int i3) {
  const int indices[] = {i0, i1, i2, i3};
  emu::load_box(shared, &map, &barrier, indices, 4);
}

KD_DEVICE void copy_range(void* shared, const void* global, int bytes, Barrier& barrier) {
  emu::load_range(shared, global, bytes, &barrier);
}

KD_DEVICE void store_box(const void* shared, const TensorMap& map, int i0, int i1, int i2, int i3) {
  const int indices[] = {i0, i1, i2, i3};
  emu::store_box(shared, &map, indices, 4);
}
KD_DEVICE void add_range(float* global, const void* shared, int bytes) {
  emu::add_range(global, shared, bytes);
}
KD_DEVICE void commit_stores() { emu::commit_stores(); }
template <int kPending>
KD_DEVICE void wait_stores() {
  emu::wait_stores(kPending);
}
KD_DEVICE void finish_stores() { emu::wait_stores(0); }
KD_DEVICE void finish_global_accesses() {}

KD_DEVICE void wait_at(int barrier, int threads) { emu::named_barrier(barrier, threads, true); }
KD_DEVICE void signal(int barrier, int threads) { emu::named_barrier(barrier, threads, false); }

template <int kRegisters>
KD_DEVICE void shrink_registers() {
  static_assert(kRegisters >= 24 && kRegisters <= 256 && kRegisters % 8 == 0);
  emu::set_registers(kRegisters, false);
}
template <int kRegisters>
KD_DEVICE void grow_registers() {
  static_assert(kRegisters >= 24 && kRegisters <= 256 && kRegisters % 8 == 0);
  emu::set_registers(kRegisters, true);
}

}  // namespace kd
