// What a function can give over whole ranges of its arguments. tracing/ranges.py writes calls of these.
#pragma once

#include "arch/arch.h"
#include "arch/hints.h"

namespace kd {

// Both ends belong to it. Floats with an end that is not finite may be anything, NaN too.
template <class T>
struct Bounds {
  T low, high;

  KD_DEVICE bool is_known() const {
    if constexpr (kSame<T, float>) return is_finite(low) && is_finite(high);
    return true;
  }
  KD_DEVICE Bounds with(const Bounds& other) const { return {min(low, other.low), max(high, other.high)}; }
};

template <class T>
KD_DEVICE Bounds<T> point(T value) {
  if constexpr (kSame<T, float>) {
    if (!is_finite(value)) return {-infinity(), infinity()};
  }
  return {value, value};
}

template <int kBit = 1, class T>
KD_DEVICE Bounds<T> over_lanes(const Bounds<T>& own) {
  if constexpr (kSame<T, bool>) {
    return {!wave_any(!own.low), wave_any(own.high)};
  } else if constexpr (kBit < kWaveSize) {
    // Unless hidden, clang may fold the exchange into a comparison that RDNA3 lacks.
    const auto word = [](u32 bits) { return u32(per_lane(shuffle_xor<kBit>(bits))); };
    const auto other = [&](T value) {
      if constexpr (sizeof(T) == 8) {
        return T(u64(word(value >> 32)) << 32 | word(value));
      } else {
        return bit_cast<T>(word(bit_cast<u32>(value)));
      }
    };
    return over_lanes<2 * kBit>(own.with({other(own.low), other(own.high)}));
  } else {
    return own;
  }
}

// By a wave, which tries every index.
template <class Function>
KD_DEVICE auto over_indices(Function function, Bounds<int> index) {
  constexpr int kAtOnce = 128 / kWaveSize;
  auto own = point(function(index.low));
  KD_NO_UNROLL
  for (int first = index.low; first <= index.high; first += kAtOnce * kWaveSize) {
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      own = own.with(point(function(min(first + i * kWaveSize + lane_id(), index.high))));
  }
  return over_lanes(own);
}

template <class Function, class T, class... Rest>
KD_DEVICE auto at_corners(Function function, const Bounds<T>& first, const Bounds<Rest>&... rest) {
  const auto at = [&](T value) {
    if constexpr (sizeof...(Rest) == 0) {
      return point(function(value));
    } else {
      return at_corners([&](Rest... others) { return function(value, others...); }, rest...);
    }
  };
  return at(first.low).with(at(first.high));
}

// `monotone` says that here the function only rises or only falls with each argument while the others stay.
// Else only points can be judged, and the result may be `anything`.
template <class Result, class Function, class... T>
KD_DEVICE Bounds<Result> over_ranges(Function function, bool monotone, Bounds<Result> anything,
                                     const Bounds<T>&... ranges) {
  const bool known = (ranges.is_known() && ...) && (monotone || ((ranges.low == ranges.high) && ...));
  return known ? at_corners(function, ranges...) : anything;
}

}  // namespace kd
