// Exchanges between the lanes of a wave. Every lane of the wave must take part.
#pragma once

#include "arch/threads.h"
#if KD_AMD
#include "arch/wave_amd.h"
#endif

namespace kd {

// The 32-bit `value` of lane `source`.
template <class T>
KD_DEVICE T shuffle(T value, int source) {
  const u32 word = bit_cast<u32>(value);
#if KD_EMULATED
  return bit_cast<T>(emu::shuffle(word, source));
#elif KD_NVIDIA
  return bit_cast<T>(__shfl_sync(0xffffffffu, word, source));
#else
  return bit_cast<T>(__builtin_amdgcn_ds_bpermute(source * 4, word));
#endif
}

// The 32-bit `value` of the lane whose index differs in the bits of kMask.
template <int kMask, class T>
KD_DEVICE T shuffle_xor(T value) {
  static_assert(kMask < kWaveSize);
#if KD_NVIDIA && !KD_EMULATED
  return bit_cast<T>(__shfl_xor_sync(0xffffffffu, bit_cast<u32>(value), kMask));
#else
#if KD_AMD
  if constexpr (kMask < 32) return bit_cast<T>(amd::exchange<kMask>(bit_cast<u32>(value)));
#endif
  return shuffle(value, lane_id() ^ kMask);
#endif
}

KD_DEVICE bool wave_any(bool condition) {
#if KD_EMULATED
  return emu::ballot(condition) != 0;
#elif KD_NVIDIA
  return __any_sync(0xffffffffu, condition);
#elif KD_WAVE_SIZE == 64
  return __builtin_amdgcn_ballot_w64(condition) != 0;
#else
  return __builtin_amdgcn_ballot_w32(condition) != 0;
#endif
}

// Combines `value` over the lanes that differ in the index bits from kFirst up to, but not including,
// kEnd (both powers of two). All of them get the result. The default is the whole wave.
template <int kEnd = kWaveSize, int kFirst = 1, class T, class Combine>
KD_DEVICE T wave_reduce(T value, Combine combine) {
  if constexpr (kFirst < kEnd) {
    return wave_reduce<kEnd, kFirst * 2>(combine(value, shuffle_xor<kFirst>(value)), combine);
  } else {
    return value;
  }
}

}  // namespace kd
