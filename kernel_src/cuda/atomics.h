// CUDA's atomic functions and fences.
#pragma once

#include "arch/atomic.h"
#include "cuda/half.h"

#if !KD_NVRTC
// Templates, so that a kernel's own overload, such as an atomicMax for floats, comes first.
#define KD_ATOMIC(name, takes_floats, ...)                                                     \
  template <class T>                                                                           \
  KD_DEVICE T name(T* address, kd::Exactly<T> value) {                                         \
    static_assert(takes_floats || kd::kIsInteger<T>, "CUDA has " #name " for integers alone"); \
    return __VA_ARGS__;                                                                        \
  }                                                                                            \
  template <class T>                                                                           \
  KD_DEVICE T name##_block(T* address, kd::Exactly<T> value) {                                 \
    return name(address, value);                                                               \
  }
KD_ATOMIC(atomicAdd, true, kd::atomic_add(address, value))
KD_ATOMIC(atomicExch, true, kd::atomic_exchange(address, value))
KD_ATOMIC(atomicSub, false, kd::atomic_add(address, T(0u - value)))
KD_ATOMIC(atomicMin, false, kd::atomic_min(address, value))
KD_ATOMIC(atomicMax, false, kd::atomic_max(address, value))
KD_ATOMIC(atomicAnd, false, kd::atomic_and(address, value))
KD_ATOMIC(atomicOr, false, kd::atomic_or(address, value))
KD_ATOMIC(atomicXor, false, kd::atomic_xor(address, value))
KD_ATOMIC(atomicInc, false, kd::atomic_update(address, [=](T old) { return old >= value ? 0 : old + 1; }))
KD_ATOMIC(atomicDec, false,
          kd::atomic_update(address, [=](T old) { return !old || old > value ? value : old - 1; }))
#undef KD_ATOMIC

template <class T>
KD_DEVICE T atomicCAS(T* address, kd::Exactly<T> expected, kd::Exactly<T> desired) {
  static_assert(kd::kIsInteger<T>, "CUDA has atomicCAS for integers alone");
  return kd::atomic_compare_exchange(address, expected, desired);
}

KD_DEVICE void __threadfence() { kd::fence_device(); }
KD_DEVICE void __threadfence_block() { kd::fence_block(); }
#endif

template <class S>
KD_DEVICE kd::cuda::Half<S> atomicAdd(kd::cuda::Half<S>* address, kd::Exactly<kd::cuda::Half<S>> value) {
  return kd::atomic_update(address, [=](kd::cuda::Half<S> old) { return old + value; });
}

template <class S>
KD_DEVICE kd::cuda::Half2<S> atomicAdd(kd::cuda::Half2<S>* address, kd::Exactly<kd::cuda::Half2<S>> value) {
  return kd::atomic_update(address, [=](kd::cuda::Half2<S> old) { return old + value; });
}
