// What lets some waves of a block load while others compute, on Hopper: TMA, barriers in
// shared memory, and handing registers from one warpgroup to another.
#pragma once

#include "arch/arch.h"

#if KD_EMULATED
#include "arch/pipeline_emulated.h"
#else

namespace kd {

// Passes from phase to phase, each time that enough threads have arrived and all expected bytes have landed.
struct alignas(8) Barrier {
  u64 state;

  // By one thread, followed by `publish_barriers` and a block barrier.
  KD_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  KD_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  KD_DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Waits for the end of a phase of this parity. The one before the first counts as odd.
  KD_DEVICE void wait(u32 parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

KD_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's loads and stores in shared memory before what TMA or wgmma does there
// after the next barrier. The barrier alone does not: those two can overtake even a load.
KD_DEVICE void finish_shared_accesses() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The opposite of `load_matrices<false>`.
KD_DEVICE void store_matrices(void* row, const Vec<u32, 4>& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// True in exactly one lane. Unlike a test of the lane's index, it lets the compiler keep scalar registers.
KD_DEVICE bool elect_lane() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

KD_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box at these indices, outermost first, and counts its bytes at `barrier`. kReadOnce lets them
// leave the cache first.
template <bool kReadOnce = false>
KD_DEVICE void copy_box(void* shared, const TensorMap& map, Barrier& barrier, int i0, int i1, int i2,
                        int i3) {
#define KD_COPY_BOX(hint, policy)                                                                 \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
               " [%0], [%1, {%3, %4, %5, %6}], [%2]" policy ";" ::"r"(shared_address(shared)),    \
               "l"(&map), "r"(shared_address(&barrier)), "r"(i3), "r"(i2), "r"(i1), "r"(i0),      \
               "l"(evict_first())                                                                 \
               : "memory")
  if constexpr (kReadOnce) {
    KD_COPY_BOX(".L2::cache_hint", ", %7");
  } else {
    KD_COPY_BOX("", "");
  }
#undef KD_COPY_BOX
}

// The same for a range of bytes. Addresses and size are multiples of 16.
KD_DEVICE void copy_range(void* shared, const void* global, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Brings a box into the L2 cache.
KD_DEVICE void prefetch_box(const TensorMap& map, int i0, int i1, int i2, int i3) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(i3),
               "r"(i2), "r"(i1), "r"(i0)
               : "memory");
}

// The opposite of `copy_box`. It takes no negative index, and leaves out what lies beyond the tensor, but
// writes each row up to a multiple of 16 bytes.
KD_DEVICE void store_box(const void* shared, const TensorMap& map, int i0, int i1, int i2, int i3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
      "r"(shared_address(shared)), "r"(i3), "r"(i2), "r"(i1), "r"(i0)
      : "memory");
}

// A store that adds floats to global memory, each atomically. Addresses and size are multiples of 16 bytes.
KD_DEVICE void add_range(float* global, const void* shared, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

// Closes the group of this thread's stores since the last call.
KD_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of those groups still read shared memory. None may when the thread ends.
template <int kPending>
KD_DEVICE void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all those groups have reached global memory.
KD_DEVICE void finish_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// As `finish_shared_accesses`, for global memory and in either direction.
KD_DEVICE void finish_global_accesses() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// One of the block's barriers 1 to 15, which opens once `threads` have waited at it or signalled it.
KD_DEVICE void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
KD_DEVICE void signal(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// By a whole warpgroup: sets the registers of each of its threads.
template <int kRegisters>
KD_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
KD_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace kd
#endif
