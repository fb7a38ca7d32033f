// Global memory that a kernel touches once, such as activations and weights.
#pragma once

#include "arch/memory.h"

namespace kd {

// `load` and `store` as one instruction: left to itself, NVIDIA's compiler sometimes splits a 16-byte store
// into four. The load is coherent, so it may be of memory that the same thread writes later.
template <class T>
KD_DEVICE T load_streaming(const void* address) {
#if KD_NVIDIA && !KD_EMULATED
  if constexpr (sizeof(T) == 16) {
    Vec<u32, 4> w;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address)
                 : "memory");
    return bit_cast<T>(w);
  } else
#endif
    return load<T>(address);
}

template <class T>
KD_DEVICE void store_streaming(void* address, const T& value) {
#if KD_NVIDIA && !KD_EMULATED
  if constexpr (sizeof(T) == 16) {
    const auto w = bit_cast<Vec<u32, 4>>(value);
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};"
                 :
                 : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(address)
                 : "memory");
  } else
#endif
    store(address, value);
}

// 16 aligned bytes that no thread of this launch writes. They displace nothing in the first-level cache.
KD_DEVICE Vec<u32, 4> read_once(const void* address) {
#if KD_EMULATED
  return load<Vec<u32, 4>>(address);
#elif KD_NVIDIA
  Vec<u32, 4> v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "l"(address));
  return v;
#else
  using Words = u32 __attribute__((ext_vector_type(4)));
  return bit_cast<Vec<u32, 4>>(__builtin_nontemporal_load(static_cast<const Words*>(address)));
#endif
}

// A load that leaves nothing in the first-level cache, which is not coherent. So it may come before
// `await_previous_launch`, if a stale value does no harm, and the same load afterwards is still fresh.
KD_DEVICE i32 read_early(const i32* address) {
#if KD_SM >= 90 && !KD_EMULATED
  return *static_cast<const volatile i32*>(address);
#else
  return *address;
#endif
}

// A hint to bring a range into the second-level cache; both arguments are multiples of 16. That cache is
// coherent, so this may come before `await_previous_launch`.
KD_DEVICE void prefetch_range([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if KD_SM >= 90 && !KD_EMULATED
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace kd
