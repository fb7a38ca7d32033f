// AMD's lane exchanges that need no address register. DPP and permlane are vector instructions, and DPP
// folds into the one that uses its result; a swizzle passes through the LDS crossbar, but not its memory.
// The emulated branches decode the same control words, as the instruction set manuals define them.
#pragma once

#include "arch/threads.h"

namespace kd::amd {

constexpr int kRowRotate = 0x120, kHalfRowMirror = 0x141, kRowXor = 0x160;

// A row is 16 lanes. Controls below 0x100 name, in two bits each, the source of each lane of a quad.
template <int kControl>
KD_DEVICE u32 dpp(u32 word) {
#if KD_EMULATED
  const int lane = lane_id(), row = lane & ~15;
  if (kControl < 0x100) return emu::shuffle(word, (lane & ~3) | (kControl >> 2 * (lane & 3) & 3));
  if (kControl == kHalfRowMirror) return emu::shuffle(word, (lane & ~7) | (7 - (lane & 7)));
  if ((kControl & ~15) == kRowRotate) return emu::shuffle(word, row | ((lane - kControl) & 15));
  return emu::shuffle(word, row | ((lane ^ kControl) & 15));
#else
  return __builtin_amdgcn_update_dpp(0, int(word), kControl, 0xf, 0xf, true);
#endif
}

// Within 32 lanes: the pattern holds five bits each to and, or and xor with the lane's index.
template <int kPattern>
KD_DEVICE u32 swizzle(u32 word) {
#if KD_EMULATED
  const int lane = lane_id();
  return emu::shuffle(word, (lane & 32) | ((((lane & kPattern) | kPattern >> 5) ^ kPattern >> 10) & 31));
#else
  return __builtin_amdgcn_ds_swizzle(int(word), kPattern);
#endif
}

#if KD_RDNA
// For the result of an instruction that reads other lanes. LLVM does not know that of permlane (ROCm 6) or of
// WMMA, and sinks them into a branch that uses the result, where those lanes are inactive. It never sinks an
// `asm`. This one is not volatile, so loads may still be scheduled across it.
template <class T>
KD_DEVICE T before_any_branch(T result) {
#if !KD_EMULATED
  asm("" : "+v"(result));
#endif
  return result;
}

// From the other row: nibble i of kSources is the lane there that lane i of this row reads.
template <u64 kSources>
KD_DEVICE u32 permute_other_row(u32 word) {
#if KD_EMULATED
  return emu::shuffle(word, (~lane_id() & 16) | int(kSources >> 4 * (lane_id() & 15) & 15));
#else
  return before_any_branch(
      __builtin_amdgcn_permlanex16(word, word, u32(kSources), u32(kSources >> 32), false, false));
#endif
}
#endif

// The word of the lane whose index differs in the bits of kMask, which is below 32.
template <int kMask>
KD_DEVICE u32 exchange(u32 word) {
  if constexpr (kMask < 4) {
    return dpp<0b11'10'01'00 ^ (kMask * 0b01'01'01'01)>(word);
#if KD_RDNA
  } else if constexpr (kMask < 16) {
    return dpp<kRowXor + kMask>(word);
  } else {
    return permute_other_row<0xfedcba9876543210 ^ (kMask - 16) * 0x1111111111111111ull>(word);
#else
  } else if constexpr (kMask < 8) {
    return exchange<kMask ^ 7>(dpp<kHalfRowMirror>(word));
  } else if constexpr (kMask == 8) {
    return dpp<kRowRotate + 8>(word);
  } else {
    return swizzle<kMask << 10 | 31>(word);
#endif
  }
}

}  // namespace kd::amd
