// Prefix sums over the threads of a block.
#pragma once

#include "arch/arch.h"

namespace kd {

struct PrefixSums {
  i64 before, total;
};

template <int kBit = 1>
KD_DEVICE PrefixSums wave_sums(PrefixSums sums) {
  if constexpr (kBit < kWaveSize) {
    const u64 low = shuffle_xor<kBit>(u32(sums.total)), high = shuffle_xor<kBit>(u32(sums.total >> 32));
    const i64 other = high << 32 | low;
    return wave_sums<2 * kBit>({sums.before + (lane_id() & kBit ? other : 0), sums.total + other});
  } else {
    return sums;
  }
}

// Of the threads before this one, and of all. A barrier must come before the next use of `wave_totals`.
KD_DEVICE PrefixSums block_sums(i64 own, i64* wave_totals) {
  PrefixSums sums = wave_sums({0, own});
  if (lane_id() == 0) wave_totals[wave_id()] = sums.total;
  sync_block();
  sums.total = 0;
  KD_UNROLL
  for (int wave = 0; wave < kThreads / kWaveSize; ++wave) {
    sums.total += wave_totals[wave];
    sums.before += wave < wave_id() ? wave_totals[wave] : 0;
  }
  return sums;
}

}  // namespace kd
