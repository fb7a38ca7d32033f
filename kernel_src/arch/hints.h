// Hints that keep AMD's compiler within its registers. They change no result, and are nothing elsewhere.
#pragma once

#include "arch/types.h"

namespace kd {

// The opposite of `uniform`: `x` in a vector register, with all that the compiler knew of it forgotten.
// What follows from it takes no scalar registers, and a mask made by it never turns into a branch.
KD_DEVICE int per_lane(int x) {
#if KD_AMD && !KD_EMULATED
  asm("" : "+v"(x));
#endif
  return x;
}

// No instruction moves across this point, so an unrolled loop cannot start all its loads at once.
KD_DEVICE void schedule_fence() {
#if KD_AMD && !KD_EMULATED
  __builtin_amdgcn_sched_barrier(0);
#endif
}

}  // namespace kd
