// Messages between the blocks of a cluster. Only architectures with the `clusters` feature define these.
#pragma once

#include "arch/memory.h"

namespace kd {

// In shared memory, at the same place in every block. It counts the bytes that arrive, and serves once.
struct alignas(8) Mailbox {
  u64 state;
};

#if KD_HAS_CLUSTERS && !KD_EMULATED
// By one thread, before `announce_block`.
KD_DEVICE void open_mailbox(Mailbox* box, int bytes) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(box)),
      "r"(bytes)
      : "memory");
}

// Every thread calls one and later the other, once. After that all blocks run and their mailboxes are open.
KD_DEVICE void announce_block() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KD_DEVICE void await_blocks() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores `value` in block `rank`, at that block's `slot`. That block must not end before `await_mail`.
KD_DEVICE void send(int rank, float* slot, float value, Mailbox* box) {
  asm volatile(
      "{\n"
      ".reg .b32 slot, box;\n"
      "mapa.shared::cluster.u32 slot, %0, %2;\n"
      "mapa.shared::cluster.u32 box, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [box];\n"
      "}" ::"r"(shared_address(slot)),
      "r"(shared_address(box)), "r"(rank), "r"(bit_cast<u32>(value))
      : "memory");
}

// Waits until all the bytes that the mailbox expects are there.
KD_DEVICE void await_mail(Mailbox* box) {
  for (u32 done = 0; !done;) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;\n"
        "selp.u32 %0, 1, 0, done;\n"
        "}"
        : "=r"(done)
        : "r"(shared_address(box))
        : "memory");
  }
}

#else
KD_DEVICE void open_mailbox(Mailbox* box, int bytes);
KD_DEVICE void announce_block();
KD_DEVICE void await_blocks();
KD_DEVICE void send(int rank, float* slot, float value, Mailbox* box);
KD_DEVICE void await_mail(Mailbox* box);
#endif

}  // namespace kd
