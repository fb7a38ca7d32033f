// Hints to AMD's compiler. They change no result, and are nothing elsewhere.
#pragma once

#include "arch/types.h"

namespace kd {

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

// No instruction moves across this point, so an unrolled loop cannot start all its loads at once.
KD_DEVICE void schedule_fence() {
#if KD_AMD && !KD_EMULATED
  __builtin_amdgcn_sched_barrier(0);
#endif
}

}  // namespace kd
