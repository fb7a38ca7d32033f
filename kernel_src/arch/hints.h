// Hints to one vendor's compiler. They change no result, and are nothing to the other compilers.
#pragma once

#include "arch/types.h"

namespace kd {

// Keeps a value in its register. Left to itself, NVIDIA's compiler repeats all the arithmetic behind an
// address at every use.
KD_DEVICE int pinned(int value) {
#if KD_NVIDIA && !KD_EMULATED
  asm volatile("" : "+r"(value));
#endif
  return value;
}

// `constant < x`, for a constant from 0 up. CDNA's comparisons hold those up to 64, and each larger one would
// take a scalar register all through a loop.
KD_DEVICE bool is_below(int constant, int x) {
#if KD_CDNA
  return constant % 64 < int(u32(x) - constant / 64 * 64);
#else
  return constant < x;
#endif
}

// Waits here for the loads of `words`. If their first use is in a loop, AMD's compiler waits there, and so in
// every round for the loop's own loads too.
template <class Words>
KD_DEVICE void arrived([[maybe_unused]] const Words& words) {
#if KD_AMD && !KD_EMULATED
  KD_UNROLL
  for (u32 word : bit_cast<Vec<u32, sizeof(Words) / 4> >(words).values) asm volatile("" ::"v"(word));
#endif
}

// For a pointer into global memory.
template <class T>
KD_DEVICE T* pinned(T* pointer) {
#if KD_NVIDIA && !KD_EMULATED
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// The opposite of `uniform`: `x` in a vector register, with all that the compiler knew of it forgotten.
// What follows from it takes no scalar registers and is not hoisted out of a loop, and a mask made by it
// never turns into a branch.
KD_DEVICE int per_lane(int x) {
#if KD_AMD && !KD_EMULATED
  asm volatile("" : "+v"(x));
#endif
  return x;
}
KD_DEVICE i64 per_lane_wide(i64 x) {
#if KD_AMD && !KD_EMULATED
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// `x`, which all lanes agree on, in a scalar register. As with `per_lane`, what follows from it is not
// hoisted.
KD_DEVICE int per_wave(int x) {
#if KD_AMD && !KD_EMULATED
  x = __builtin_amdgcn_readfirstlane(x);
  asm volatile("" : "+s"(x));
#endif
  return x;
}

// `pointer`, which is to global memory. Where hiprtc loses track of that, it falls back on flat loads, and
// every wait for shared memory then waits for those too.
template <class T>
KD_DEVICE T* in_global(T* pointer) {
#if KD_AMD && !KD_EMULATED
  return (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<u64>(pointer);
#else
  return pointer;
#endif
}

// The kernel's `p`, loaded anew. Else AMD's compiler loads every parameter at the start, and holds or spills
// those that the main loop does not need.
template <class Params>
KD_DEVICE const Params& reloaded([[maybe_unused]] const Params& p) {
#if KD_AMD && !KD_EMULATED
  auto* arguments = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(arguments));
  return *(const Params*)arguments;
#else
  return p;
#endif
}

// A copy of some of the parameters for a loop. Else AMD's compiler reads them, and computes all that follows
// from them, each time that it comes to a branch which needs them. ROCm 7 warns of `||` between these macros.
template <class Params>
KD_DEVICE Either<KD_NVIDIA | KD_EMULATED, const Params&, Params> loaded_once(const Params& p) {
  return p;
}

// One wait for all of a wave's reads of shared memory. CDNA's compiler would have one for each.
KD_DEVICE void await_shared_loads() {
#if KD_CDNA && !KD_EMULATED
  __builtin_amdgcn_s_waitcnt(0xc07f);  // lgkmcnt(0)
#endif
}

// No instruction moves across this point, so an unrolled loop cannot start all its loads at once.
KD_DEVICE void schedule_fence() {
#if KD_AMD && !KD_EMULATED
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// The same for matrix instructions and memory accesses alone, so that arithmetic can fill their shadow.
KD_DEVICE void schedule_matrix_fence() {
#if KD_AMD && !KD_EMULATED
  __builtin_amdgcn_sched_barrier(0x402);  // The vector and the transcendental ALU may pass.
#endif
}

}  // namespace kd
