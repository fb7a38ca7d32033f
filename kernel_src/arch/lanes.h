// Exchanges among some of the lanes of a wave, with CUDA's masks and widths. wave.h has those of a whole
// wave.
#pragma once

#include "arch/threads.h"

// As a default argument, the caller's line. The emulator tells by it which lanes are in one call.
#if KD_EMULATED
#include <emu/cuda.h>
#define KD_LINE __builtin_LINE()
#else
#define KD_LINE 0
#endif

namespace kd {

using LaneMask = Unsigned<kWaveSize / 8>;

// The lanes that take part in a call. In a wave of 64, a 32-bit mask of all ones stands for the whole wave.
struct Lanes {
  LaneMask mask;
  int bits;  // Of the mask as it was given. With 0 there is none, and those take part that are there.
  int line;

  template <class Mask>
  KD_DEVICE Lanes(Mask given, int line = KD_LINE)
      : mask(sizeof(Mask) <= 4 && u32(given) == ~0u ? ~LaneMask(0) : LaneMask(Unsigned<sizeof(Mask)>(given))),
        bits(sizeof(Mask) <= 4 ? 32 : 64),
        line(line) {}

  static KD_DEVICE Lanes active(int line) {
    Lanes lanes(~u64(0), line);
    lanes.bits = 0;
    return lanes;
  }
};

// A bit for each of the lanes whose condition holds.
KD_DEVICE LaneMask ballot(Lanes lanes, bool condition) {
#if KD_EMULATED
  return emu::ballot_among(lanes.mask, lanes.bits, lanes.line, condition);
#elif KD_NVIDIA
  return __ballot_sync(lanes.bits ? lanes.mask : __activemask(), condition);
#elif KD_WAVE_SIZE == 64
  return __builtin_amdgcn_ballot_w64(condition) & lanes.mask;
#else
  return __builtin_amdgcn_ballot_w32(condition) & lanes.mask;
#endif
}

KD_DEVICE void sync_lanes([[maybe_unused]] Lanes lanes) {
#if KD_EMULATED
  emu::sync_among(lanes.mask, lanes.bits, lanes.line);
#elif KD_NVIDIA
  __syncwarp(lanes.mask);
#else
  sync_wave();
#endif
}

enum class Shuffle { kIndex, kUp, kDown, kXor };

// The word of the lane that `operand` names, within groups of `width` lanes.
template <Shuffle kKind>
KD_DEVICE u32 shuffle_word([[maybe_unused]] Lanes lanes, u32 word, int operand, int width) {
#if KD_NVIDIA && !KD_EMULATED
  const u32 mask = lanes.bits ? lanes.mask : __activemask();
  return kKind == Shuffle::kIndex  ? __shfl_sync(mask, word, operand, width)
         : kKind == Shuffle::kUp   ? __shfl_up_sync(mask, word, operand, width)
         : kKind == Shuffle::kDown ? __shfl_down_sync(mask, word, operand, width)
                                   : __shfl_xor_sync(mask, word, operand, width);
#else
  const int lane = lane_id(), first = lane & -width, step = operand & (kWaveSize - 1);
  const int wanted = kKind == Shuffle::kIndex  ? first | (step & (width - 1))
                     : kKind == Shuffle::kUp   ? lane - step
                     : kKind == Shuffle::kDown ? lane + step
                                               : lane ^ step;
  const int source = (kKind == Shuffle::kUp ? wanted >= first : wanted < first + width) ? wanted : lane;
#if KD_EMULATED
  return emu::shuffle_among(lanes.mask, lanes.bits, lanes.line, word, source, step, width);
#else
  return __builtin_amdgcn_ds_bpermute(source * 4, word);
#endif
#endif
}

// The same for a value of any size.
template <Shuffle kKind, class T>
KD_DEVICE T shuffle_among(Lanes lanes, T value, int operand, int width) {
  if constexpr (sizeof(T) <= 4) {
    using Bits = Unsigned<sizeof(T)>;
    return bit_cast<T>(Bits(shuffle_word<kKind>(lanes, bit_cast<Bits>(value), operand, width)));
  } else {
    struct Words {
      u32 at[sizeof(T) / 4];
    } words = bit_cast<Words>(value);
    KD_UNROLL
    for (u32& word : words.at) word = shuffle_word<kKind>(lanes, word, operand, width);
    return bit_cast<T>(words);
  }
}

}  // namespace kd
