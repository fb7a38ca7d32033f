// Atomic updates of global and shared memory. Each gives the old value, is atomic across the device, and
// orders no other access: that takes a fence.
#pragma once

#include "arch/math.h"
#include "arch/types.h"

namespace kd {

// A plain read that only leads to a compare-and-swap, or to an update that moves a value one way,
// may be stale. The sanitizer does not take it for a race.
KD_DEVICE void allow_stale_read([[maybe_unused]] const void* address) {
#if KD_EMULATED
  emu::allow_stale_read(address);
#endif
}

// Replaces the value with `desired` if it has the bits of `expected`. For types of 2, 4 and 8 bytes.
template <class T>
KD_DEVICE T atomic_compare_exchange(T* address, Exactly<T> expected, Exactly<T> desired) {
  using Bits = Unsigned<sizeof(T)>;
  Bits seen = bit_cast<Bits>(expected);
  allow_stale_read(address);
#if KD_EMULATED
  const Bits old = emu::atomic_load(address, sizeof(T));
  if (old == seen) emu::atomic_store(address, sizeof(T), bit_cast<Bits>(desired));
  seen = old;
#elif KD_NVIDIA
  seen = atomicCAS(reinterpret_cast<Bits*>(address), seen, bit_cast<Bits>(desired));
#else
  __hip_atomic_compare_exchange_strong(reinterpret_cast<Bits*>(address), &seen, bit_cast<Bits>(desired),
                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#endif
  return bit_cast<T>(seen);
}

// Replaces the value with `update(value)`, which may be called several times.
template <class T, class Update>
KD_DEVICE T atomic_update(T* address, Update update) {
  using Bits = Unsigned<sizeof(T)>;
#if KD_EMULATED
  const T old = bit_cast<T>(Bits(emu::atomic_load(address, sizeof(T))));
  emu::atomic_store(address, sizeof(T), bit_cast<Bits>(T(update(old))));
  return old;
#else
  for (T old = bit_cast<T>(Bits(*reinterpret_cast<volatile Bits*>(address)));;) {
    const T seen = atomic_compare_exchange(address, old, update(old));
    if (bit_cast<Bits>(seen) == bit_cast<Bits>(old)) return old;
    old = seen;
  }
#endif
}

// For integers of 4 and 8 bytes, float and double. `is_native` says for which of them there is an
// instruction, which takes a `Word`.
#if KD_EMULATED
#define KD_INSTRUCTION(nvidia, amd, Word) atomic_update(address, update)
#elif KD_NVIDIA
#define KD_INSTRUCTION(nvidia, amd, Word) \
  bit_cast<T>(nvidia(reinterpret_cast<Word*>(address), bit_cast<Word>(value)))
#else
#define KD_INSTRUCTION(nvidia, amd, Word) \
  __hip_atomic_##amd(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#endif
#define KD_ATOMIC(name, result, is_monotone, is_native, nvidia, amd, Word)               \
  template <class T>                                                                     \
  KD_DEVICE T name(T* address, Exactly<T> value) {                                       \
    static_assert(sizeof(T) >= 4, #name " takes a number of 4 or 8 bytes");              \
    [[maybe_unused]] const auto update = [=]([[maybe_unused]] T old) { return result; }; \
    if constexpr (is_monotone) allow_stale_read(address);                                \
    if constexpr (is_native)                                                             \
      return KD_INSTRUCTION(nvidia, amd, Word);                                          \
    else                                                                                 \
      return atomic_update(address, update);                                             \
  }

template <class T>
using SumWord = Either<kIsInteger<T>, Unsigned<sizeof(T)>, T>;
template <class T>
using OrderedWord = Either<(T(-1) > 0), Unsigned<sizeof(T)>, Either<sizeof(T) == 4, i32, i64>>;

KD_ATOMIC(atomic_add, old + value, false, true, atomicAdd, fetch_add, SumWord<T>)
KD_ATOMIC(atomic_min, min(old, value), true, kIsInteger<T>, atomicMin, fetch_min, OrderedWord<T>)
KD_ATOMIC(atomic_max, max(old, value), true, kIsInteger<T>, atomicMax, fetch_max, OrderedWord<T>)
KD_ATOMIC(atomic_and, (old & value), true, true, atomicAnd, fetch_and, Unsigned<sizeof(T)>)
KD_ATOMIC(atomic_or, old | value, true, true, atomicOr, fetch_or, Unsigned<sizeof(T)>)
KD_ATOMIC(atomic_xor, old ^ value, false, true, atomicXor, fetch_xor, Unsigned<sizeof(T)>)
#if KD_EMULATED
template <class T>
KD_DEVICE T atomic_exchange(T* address, Exactly<T> value) {
  static_assert(sizeof(T) >= 4, "atomic_exchange takes a number of 4 or 8 bytes");
  using Bits = Unsigned<sizeof(T)>;
  return bit_cast<T>(Bits(emu::atomic_exchange(address, sizeof(T), bit_cast<Bits>(value))));
}
#else
KD_ATOMIC(atomic_exchange, value, false, true, atomicExch, exchange, Unsigned<sizeof(T)>)
#endif
#undef KD_ATOMIC
#undef KD_INSTRUCTION

// Whoever sees an access of this thread after the fence also sees those before it: any thread of the device,
// or of the block.
#if KD_EMULATED
KD_DEVICE void fence_device() { emu::fence(true); }
KD_DEVICE void fence_block() { emu::fence(false); }
#elif KD_NVIDIA
KD_DEVICE void fence_device() { __threadfence(); }
KD_DEVICE void fence_block() { __threadfence_block(); }
#else
KD_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
KD_DEVICE void fence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }
#endif

// Adds to neighbouring floats, each one atomically, and gives nothing back.
#if KD_SM >= 90
constexpr int kAtomicRun = 4;
#else
constexpr int kAtomicRun = 1;
#endif
KD_DEVICE void atomic_add_run(float* address, const Vec<float, kAtomicRun>& run) {
#if KD_SM >= 90 && !KD_EMULATED
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(run[0]), "f"(run[1]),
               "f"(run[2]), "f"(run[3])
               : "memory");
#else
  for (int i = 0; i < kAtomicRun; ++i) atomic_add(address + i, run[i]);
#endif
}

// A store that follows all the thread's earlier accesses, and the load that looks for it.
#if KD_EMULATED
KD_DEVICE void atomic_publish(int* address, int value) { fence_device(), atomic_exchange(address, value); }
KD_DEVICE int atomic_read(int* address) { return atomic_add(address, 0); }
#elif KD_NVIDIA
KD_DEVICE void atomic_publish(int* address, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
KD_DEVICE int atomic_read(int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
#else
KD_DEVICE void atomic_publish(int* address, int value) {
  __hip_atomic_store(address, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
}
KD_DEVICE int atomic_read(int* address) {
  return __hip_atomic_load(address, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}
#endif

// For the body of a loop that reads until another thread has published.
KD_DEVICE void while_unchanged([[maybe_unused]] const int* address) {
#if KD_EMULATED
  emu::await_change(address);
#endif
}

}  // namespace kd
