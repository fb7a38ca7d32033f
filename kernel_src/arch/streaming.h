// Global memory that a kernel touches once. Each of these is one instruction: left to itself, NVIDIA's
// compiler sometimes splits a 16-byte store into four. The loads are coherent, so they may be of memory that
// the same thread writes later.
#pragma once

#include "arch/memory.h"

namespace kd {

// How the caches treat such data. It never changes a result.
enum class Caching { kNormal, kEvictFirst, kBypassL1 };

#if KD_NVIDIA && !KD_EMULATED
#define KD_LOAD_16(hint)                                          \
  asm volatile("ld.global" hint ".v4.u32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])   \
               : "l"(address)                                     \
               : "memory")
#define KD_STORE_16(hint)                                                 \
  asm volatile("st.global" hint ".v4.u32 [%4], {%0, %1, %2, %3};"         \
               :                                                          \
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(address) \
               : "memory")
#endif

template <class T, Caching kCaching = Caching::kNormal>
KD_DEVICE T load_streaming(const void* address) {
#if KD_NVIDIA && !KD_EMULATED
  if constexpr (sizeof(T) == 16) {
    Vec<u32, 4> w;
    if constexpr (kCaching == Caching::kNormal) KD_LOAD_16("");
    if constexpr (kCaching == Caching::kEvictFirst) KD_LOAD_16(".cs");
    if constexpr (kCaching == Caching::kBypassL1) KD_LOAD_16(".L1::no_allocate");
    return bit_cast<T>(w);
  } else
#endif
    return load<T>(address);
}

template <Caching kCaching = Caching::kNormal, class T>
KD_DEVICE void store_streaming(void* address, const T& value) {
#if KD_NVIDIA && !KD_EMULATED
  if constexpr (sizeof(T) == 16) {
    const auto w = bit_cast<Vec<u32, 4>>(value);
    if constexpr (kCaching == Caching::kNormal) KD_STORE_16("");
    if constexpr (kCaching == Caching::kEvictFirst) KD_STORE_16(".cs");
    if constexpr (kCaching == Caching::kBypassL1) KD_STORE_16(".L1::no_allocate");
  } else
#endif
    store(address, value);
}

#undef KD_LOAD_16
#undef KD_STORE_16

}  // namespace kd
