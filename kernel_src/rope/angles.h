// The cosine and sine by which each pair of one token turns.
//
// A float product of position and frequency is off by 3e-2 at position one million. So the product and its
// reduction to one quadrant are done in double, which takes four operations, and only the rest in float.
#pragma once

#include "arch/arch.h"

namespace kd::rope {

KD_CONSTANT(kFromTables, false);
KD_TYPE(Table, float);
KD_CONSTANT(kFromFrequencies, false);
KD_TYPE(Frequency, float);

// How a kernel's `Params` begin.
struct Angles {
  int wide_positions;     // They have 64 bits.
  const void* positions;  // If null, they count up from `first_token`.
  i64 positions_strides[2], first_token;
  f64 pair_ratio, chunk_ratio;  // From a frequency to the next pair's, and to the next chunk's.
  const Frequency* inv_freq;
  i64 inv_freq_stride;
  const Table *cos, *sin;
  i64 cos_strides[2], sin_strides[2], table_rows;
};

struct Rotation {
  float cos, sin;
};

constexpr f64 kQuadrantsPerRadian = 0.6366197723675814;
constexpr float kRadiansPerQuadrant = 1.5707963267948966f;
constexpr float kFrequencyLimit = 65536;

// For an angle in quadrants, below 2^51 in size. Each value is good to 2^-22, absolute.
KD_DEVICE Rotation rotation_by(f64 quadrants) {
  // Adding this rounds to an integer, and leaves it in the lowest bits.
  constexpr f64 kRounder = 0x1.8p52;
  const f64 rounded = quadrants + kRounder;
  const u32 quadrant = u32(bit_cast<u64>(rounded));
  const float x = float(quadrants - (rounded - kRounder)) * kRadiansPerQuadrant;

  // Up to pi/4, Taylor's series need only these terms.
  const float x2 = x * x;
  const float sin = fma(x * x2, fma(x2, fma(x2, fma(x2, 1.f / 362880, -1.f / 5040), 1.f / 120), -1.f / 6), x);
  const float cos = fma(x2, fma(x2, fma(x2, fma(x2, 1.f / 40320, -1.f / 720), 1.f / 24), -0.5f), 1.f);

  const Rotation near = quadrant & 1 ? Rotation{-sin, cos} : Rotation{cos, sin};
  return quadrant & 2 ? Rotation{-near.cos, -near.sin} : near;
}

// first * ratio^exponent
KD_DEVICE f64 geometric_term(f64 first, f64 ratio, int exponent) {
  KD_NO_UNROLL
  for (; exponent; exponent >>= 1, ratio *= ratio) {
    if (exponent & 1) first *= ratio;
  }
  return first;
}

KD_DEVICE i64 position_of(const Angles& p, int batch, int token) {
  if (!p.positions) return p.first_token + token;
  const i64 at = batch * p.positions_strides[0] + token * p.positions_strides[1];
  return p.wide_positions ? static_cast<const i64*>(p.positions)[at]
                          : static_cast<const i32*>(p.positions)[at];
}

template <int kCount>
KD_DEVICE Vec<Table, kCount> table_run(const Table* table, const i64 (&strides)[2], i64 row, int first) {
  return load<Vec<Table, kCount>>(table + row * strides[0] + (kCount == 1 ? first * strides[1] : first));
}

// The rotations of the kPairs pairs from `chunk * kPairs` on.
template <int kPairs>
KD_DEVICE void find_rotations(Rotation (&rotations)[kPairs], const Angles& p, i64 position, int chunk) {
  // The hot path cannot refuse a position or a frequency that is out of range, so it gives NaN.
  const float nan = not_a_number();
  const f64 scale = position == i32(position) ? f64(position) * kQuadrantsPerRadian : f64(nan);
  if constexpr (kFromTables) {
    const bool inside = u64(position) < u64(p.table_rows);
    const i64 row = inside ? position : 0;
    const auto cos = table_run<kPairs>(p.cos, p.cos_strides, row, chunk * kPairs);
    const auto sin = table_run<kPairs>(p.sin, p.sin_strides, row, chunk * kPairs);
    KD_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      rotations[i] = {inside ? to_float(cos[i]) : nan, to_float(sin[i])};
    }
  } else if constexpr (kFromFrequencies) {
    KD_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Frequency frequency = p.inv_freq[(chunk * kPairs + i) * p.inv_freq_stride];
      const bool inside = frequency >= -kFrequencyLimit && frequency <= kFrequencyLimit;
      rotations[i] = rotation_by(scale * (inside ? frequency : Frequency(nan)));
    }
  } else {
    f64 quadrants = geometric_term(scale, p.chunk_ratio, chunk);
    KD_UNROLL
    for (int i = 0; i < kPairs; ++i, quadrants *= p.pair_ratio) rotations[i] = rotation_by(quadrants);
  }
}

}  // namespace kd::rope
