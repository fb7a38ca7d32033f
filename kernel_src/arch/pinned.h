// Keeps a value in its register. Left to itself, NVIDIA's compiler repeats all the arithmetic behind an
// address at every use.
#pragma once

#include "arch/types.h"

namespace kd {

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

}  // namespace kd
