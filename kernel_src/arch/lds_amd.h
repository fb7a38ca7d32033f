// CDNA4's ways into and out of LDS: loads from global memory that need no registers, and a read that
// transposes.
#pragma once

#include "arch/memory.h"
#include "arch/threads.h"

namespace kd::amd {

#if KD_CDNA >= 4
constexpr bool kHasDirectLoads = true;

// Starts to copy each lane's 16 bytes at `global + offset` to `shared + shift + 16 * lane`. Only `offset`
// differs.
//
// With the builtin, LLVM would wait for the copy before the next read of LDS, whatever that reads. It does
// not see this one, which can only make its own waits stricter. Nor does it see the hazards: a scalar
// register that a vector instruction has written needs five cycles, and M0 one.
KD_DEVICE void load_direct(void* shared, u32 shift, const void* global, u32 offset) {
#if KD_EMULATED
  emu::copy_async(static_cast<char*>(shared) + shift + 16 * lane_id(),
                  static_cast<const char*>(global) + offset, 16);
#else
  const u64 base = u64(uniform(u64(global) >> 32)) << 32 | u32(uniform(u64(global)));
  [[maybe_unused]] u32 address;
  asm volatile("s_add_u32 m0, %1, %2\n\ts_nop 3\n\tglobal_load_lds_dwordx4 %3, %4"
               : "={m0}"(address)
               : "s"(uniform(u64(shared))), "i"(shift), "v"(offset), "s"(base)
               : "scc", "memory");
#endif
}

// For all of this wave's. The other waves need a barrier after it.
KD_DEVICE void await_direct_loads() {
#if KD_EMULATED
  emu::commit_copies(), emu::wait_copies(0);
#else
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

// By a whole wave. Sixteen lanes read 4 x 16 elements of 16 bits, lane l the four from column 4 (l % 4) of
// row l / 4 on. It receives column l.
KD_DEVICE Vec<u32, 2> read_transposed(const void* own) {
#if KD_EMULATED
  Vec<u32, 2> words = load<Vec<u32, 2>>(own), column;
  emu::transpose_runs(column.values, words.values);
  return column;
#else
  using Shorts = short __attribute__((ext_vector_type(4)));
  return bit_cast<Vec<u32, 2>>(
      __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Shorts*)own));
#endif
}

#else
// The same names, so that portable code needs no #if.
constexpr bool kHasDirectLoads = false;
KD_DEVICE void load_direct(void*, u32, const void*, u32) {}
KD_DEVICE void await_direct_loads() {}
#endif

}  // namespace kd::amd
