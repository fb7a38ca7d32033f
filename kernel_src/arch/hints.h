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

// No instruction moves across this point, so an unrolled loop cannot start all its loads at once.
KD_DEVICE void schedule_fence() {
#if KD_AMD && !KD_EMULATED
  __builtin_amdgcn_sched_barrier(0);
#endif
}

}  // namespace kd
