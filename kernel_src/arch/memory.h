// Shared memory, wide accesses and asynchronous copies.
#pragma once

#include "arch/types.h"

namespace kd {

// The block's shared memory: as many bytes as the launch asked for.
KD_DEVICE char* shared_memory() {
#if KD_EMULATED
  return emu::shared_memory();
#elif KD_NVIDIA
  extern __shared__ __align__(1024) char kd_shared[];
  return kd_shared;
#else
  extern __attribute__((shared, aligned(16))) char kd_shared[];
  return kd_shared;
#endif
}

// One access of sizeof(T) bytes, which must be aligned as T is. The references let the sanitizer
// see that: clang checks the alignment of a reference, but not that of a struct which it copies.
template <class T>
KD_DEVICE T load(const void* address) {
  const T& place = *static_cast<const T*>(address);
  return place;
}
template <class T>
KD_DEVICE void store(void* address, const T& value) {
  T& place = *static_cast<T*>(address);
  place = value;
}

// Whether global memory can be copied to shared memory without passing through registers.
constexpr bool kHasAsyncCopy = KD_HAS_ASYNC_COPY;

#if KD_NVIDIA
KD_DEVICE u32 shared_address(const void* pointer) {
#if KD_EMULATED
  return static_cast<const char*>(pointer) - shared_memory();
#else
  return u32(__cvta_generic_to_shared(pointer));
#endif
}
#endif

#if KD_HAS_ASYNC_COPY && !KD_EMULATED
// The L2 cache's policy for data that is read once.
KD_DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Starts a copy of 16 aligned bytes. Only the first `valid` are kept, and the rest become zero; all 16 must
// exist unless it is 0. kReadOnce lets them leave the cache first.
template <bool kReadOnce = false>
KD_DEVICE void copy_async(void* shared, const void* global, int valid = 16) {
  if constexpr (kReadOnce) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(valid), "l"(evict_first())
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(valid)
                 : "memory");
  }
}

// Closes the group of this thread's copies since the last call.
KD_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups are still under way.
template <int kPending>
KD_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#elif KD_HAS_ASYNC_COPY
template <bool kReadOnce = false>
KD_DEVICE void copy_async(void* shared, const void* global, int valid = 16) {
  emu::copy_async(shared, global, valid);
}
KD_DEVICE void commit_copies() { emu::commit_copies(); }
template <int kPending>
KD_DEVICE void wait_copies() {
  emu::wait_copies(kPending);
}

#else
// The same names, so that portable code needs no #if. These copies are done when they return.
template <bool kReadOnce = false>
KD_DEVICE void copy_async(void* shared, const void* global, int valid = 16) {
  if (valid == 16) return store(shared, load<Vec<u32, 4> >(global));
  for (int i = 0; i < 16; ++i)
    static_cast<u8*>(shared)[i] = i < valid ? static_cast<const u8*>(global)[i] : 0;
}
KD_DEVICE void commit_copies() {}
template <int kPending>
KD_DEVICE void wait_copies() {}
#endif

}  // namespace kd
