// Messages between the blocks of a cluster. They work only where kHasClusters.
#pragma once

#include "arch/memory.h"
#if KD_HAS_CLUSTERS
#include "arch/pipeline.h"
#endif

namespace kd {

#if KD_HAS_CLUSTERS
constexpr bool kHasClusters = true;

// In shared memory, at the same place in every block. It counts the bytes that arrive, and serves once.
using Mailbox = Barrier;

// By one thread, before `announce_block`.
KD_DEVICE void open_mailbox(Mailbox* box, int bytes) {
  box->init(1);
  box->arrive_and_expect(bytes);
  publish_barriers();
}

#if KD_EMULATED
KD_DEVICE void announce_block() { emu::announce_block(); }
KD_DEVICE void await_blocks() { emu::await_blocks(); }
KD_DEVICE void send(int rank, float* slot, float value, Mailbox* box) {
  emu::send(rank, slot, bit_cast<u32>(value), box);
}
KD_DEVICE void send(int rank, Vec<float, 4>* slot, const Vec<float, 4>& values, Mailbox* box) {
  for (int e = 0; e < 4; ++e) send(rank, slot->values + e, values[e], box);
}

#else
// Every thread calls one and later the other, once. After that all blocks run and their mailboxes are open.
KD_DEVICE void announce_block() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KD_DEVICE void await_blocks() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Where block `rank` has what this block has at `own`.
KD_DEVICE u32 address_in(int rank, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Stores `value` in block `rank`, at that block's `slot`. That block must not end before `await_mail`.
KD_DEVICE void send(int rank, float* slot, float value, Mailbox* box) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                   address_in(rank, slot)),
               "r"(address_in(rank, box)), "f"(value)
               : "memory");
}
KD_DEVICE void send(int rank, Vec<float, 4>* slot, const Vec<float, 4>& values, Mailbox* box) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          address_in(rank, slot)),
      "r"(address_in(rank, box)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}
#endif

// Waits until all the bytes that the mailbox expects are there.
KD_DEVICE void await_mail(Mailbox* box) { box->wait(0); }

#else
// The same names, so that portable code needs no #if.
constexpr bool kHasClusters = false;
using Mailbox = u64;
KD_DEVICE void open_mailbox(Mailbox*, int) {}
KD_DEVICE void announce_block() {}
KD_DEVICE void await_blocks() {}
KD_DEVICE void send(int, float*, float, Mailbox*) {}
KD_DEVICE void await_mail(Mailbox*) {}
#endif

}  // namespace kd
