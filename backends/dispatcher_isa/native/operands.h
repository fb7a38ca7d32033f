// Reads and writes operands as rows of lanes, with their modifiers.
#pragma once

#include "machine.h"

namespace isa {

// A row, or two for 64 bits.
struct Rows {
  alignas(32) u32 words[2 * kLanes];
};

// Saying that the count is a multiple of eight spares each vectorised loop its tail.
#define FOR_LANES(lane, count) for (u64 lane = 0, end = (count) & ~7u; lane < end; ++lane)

inline u64 scalar(const Wave& wave, const Operand& source) {
  if (source.index == kConstant) return source.constant;
  return join(source.words > 1 ? wave.scalars[source.index + 1] : 0, wave.scalars[source.index]);
}

inline bool is_vector(const Operand& operand) {
  return operand.index >= kVector && operand.index != kConstant;
}

// The register itself, or else `spare`. `from` moves values between lanes.
inline const u32* read(Wave& wave, const Operand& source, u32 lanes, Rows& spare, const u8* from = nullptr) {
  u32* __restrict rows = spare.words;
  if (!source.words) return rows;
  if (is_vector(source)) {
    const u32* own = wave.vector(source);
    if (from) {
      for (u32 word = 0; word < source.words; ++word, own += kLanes) {
        FOR_LANES(l, lanes) rows[word * kLanes + l] = from[l] < kLanes ? wave.take(own, from[l]) : 0;
      }
    } else if (source.conversion == kWhole) {
      return own;
    } else {
      memcpy(rows, own, sizeof(Row));
      if (source.words > 1) memcpy(rows + kLanes, own + kLanes, sizeof(Row));
    }
  } else if (const u64 value = scalar(wave, source); source.conversion == kLaneMask) {
    FOR_LANES(l, lanes) rows[l] = value >> l & 1;
    return rows;
  } else {
    FOR_LANES(l, lanes) rows[l] = value;
    if (source.words > 1) FOR_LANES(l, lanes) rows[kLanes + l] = value >> 32;
  }
  if (source.conversion == kWhole) return rows;
  u32* top = rows + (source.words > 1) * kLanes;
  const u32 left = source.left, right = source.right, mask = source.mask, flip = source.flip;
  FOR_LANES(l, lanes) top[l] = (i32(top[l] << left) >> right & mask) ^ flip;
  if (source.conversion == kHalf) FOR_LANES(l, lanes) top[l] = bits(from_half(top[l]));
  return rows;
}

// Writes the active lanes, and spoils `rows`. A scalar register takes the first lane's value, always.
inline void write(Wave& wave, const Operand& result, u32* __restrict rows, u32 lanes, u64 active) {
  if (result.conversion == kLaneMask) {
    u64 mask = 0;
    FOR_LANES(l, lanes) mask |= u64(rows[l]) << l;
    put(rows, 0, mask & active);
  } else if (result.conversion != kWhole) {
    const u32 left = result.left, mask = result.mask, keep = result.keep;
    if (result.conversion == kHalf) FOR_LANES(l, lanes) rows[l] = to_half(as_float(rows[l]));
    FOR_LANES(l, lanes) rows[l] = rows[l] << left & mask;
    if (keep) FOR_LANES(l, lanes) rows[l] |= wave.vector(result)[l] & keep;
  }
  for (u32 word = 0; word < result.words; ++word, rows += kLanes) {
    if (!is_vector(result)) {
      wave.scalars[result.index + word] = rows[0];
    } else if (u32* target = wave.vector(result) + word * kLanes; active == wave.all_lanes()) {
      memcpy(target, rows, sizeof(Row));
    } else {
      FOR_EACH_LANE(l, active) target[l] = rows[l];
    }
  }
}

}  // namespace isa
