// The functions of one lane's values that arithmetic.txt uses.
#pragma once

#include <stdint.h>

namespace isa {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

constexpr double kTurn = 6.283185307179586;

inline u32 bits(float x) { return __builtin_bit_cast(u32, x); }
inline u64 bits(double x) { return __builtin_bit_cast(u64, x); }
inline float as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline double as_float(u64 x) { return __builtin_bit_cast(double, x); }

// Integers

inline u64 join(u32 high, u32 low) { return u64(high) << 32 | low; }
inline int ones(u64 x) { return __builtin_popcountll(x); }

template <class T>
T reversed(T x) {
  T result = 0;
  for (u32 i = 0; i < 8 * sizeof(T); ++i) result = result << 1 | (x >> i & 1);
  return result;
}

// Extended by its sign if T has one.
template <class T>
T field(T x, u32 first, u32 width) {
  const u32 spare = width < 8 * sizeof(T) ? 8 * sizeof(T) - width : 0;
  return width ? T(x >> first << spare) >> spare : 0;
}

inline u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i)
    result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -(table >> i & 1);
  return result;
}

inline u32 permute_bytes(u64 data, u32 selectors) {
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 s = selectors >> shift & 255;
    const u8 byte = s < 8 ? data >> 8 * s : s < 12 ? -(data >> (16 * (s - 8) + 15) & 1) : -(s > 12);
    result |= u32(byte) << shift;
  }
  return result;
}

template <int kBits, class A, class B>
u32 dot(A a, B b) {
  u32 sum = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 32; i += kBits) sum += field(a, i, kBits) * field(b, i, kBits);
  return sum;
}

template <int kBits>
u32 mixed_dot(u32 a, u32 b, u32 signs) {
  if (signs & 1) return signs & 2 ? dot<kBits>(i32(a), i32(b)) : dot<kBits>(i32(a), b);
  return signs & 2 ? dot<kBits>(a, i32(b)) : dot<kBits>(a, b);
}

// Held to the range of kBits bits, signed if T is.
template <class T, int kBits, class Wide = i64>
Wide saturated(decltype(+Wide()) x) {
  constexpr i64 kLow = T(-1) < 0 ? -(i64(1) << (kBits - 1)) : 0, kHigh = kLow + (i64(1) << kBits) - 1;
  return x < kLow ? kLow : x > kHigh ? kHigh : x;
}

// Floats

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float floor(float x) { return __builtin_floorf(x); }
inline double floor(double x) { return __builtin_floor(x); }
inline float trunc(float x) { return __builtin_truncf(x); }
inline double trunc(double x) { return __builtin_trunc(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline double rint(double x) { return __builtin_rint(x); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline double abs(double x) { return __builtin_fabs(x); }

template <class T>
constexpr int kFractionBits = sizeof(T) == 4 ? 23 : 52;
template <class T>
constexpr int kBias = sizeof(T) == 4 ? 127 : 1023;

template <class T>
int biased_exponent(T x) {
  return bits(abs(x)) >> kFractionBits<T>;
}
template <class T>
bool is_negative(T x) {
  return bits(x) >> (8 * sizeof(T) - 1);
}
template <class T>
T quiet(T x) {
  return x == x ? x : as_float(bits(x) | decltype(bits(x))(1) << (kFractionBits<T> - 1));
}
template <class T>
bool is_signalling(T x) {
  return bits(x) != bits(quiet(x));
}

inline float flushed(float x, float smallest = 0x1p-126f) {
  return abs(x) < smallest ? as_float(bits(x) & 0x80000000) : x;
}

inline float unfused(float a, float b, float c) {
  return flushed(flushed(flushed(a) * flushed(b)) + flushed(c));
}

// The bit that v_cmp_class tests.
template <class T>
int float_class(T x, T smallest) {
  if (x != x) return !is_signalling(x);
  const int size = x == 0 ? 0 : abs(x) < smallest ? 1 : abs(x) < __builtin_inf() ? 2 : 3;
  return is_negative(x) ? 5 - size : 6 + size;
}

inline int frexp_exponent(double x) {
  int exponent = 0;
  if (__builtin_isfinite(x)) __builtin_frexp(x, &exponent);
  return exponent;
}

// Extremes. Of equal floats, -0 is the smaller.

template <class T>
T min_num(T a, T b) {
  return a != a ? quiet(b) : b < a ? b : a == b ? as_float(bits(a) | bits(b)) : a;
}
template <class T>
T max_num(T a, T b) {
  return a != a ? quiet(b) : b > a ? b : a == b ? as_float(bits(a) & bits(b)) : a;
}
template <class T>
T minimum(T a, T b) {
  return a != a ? quiet(a) : b != b ? quiet(b) : min_num(a, b);
}
template <class T>
T maximum(T a, T b) {
  return a != a ? quiet(a) : b != b ? quiet(b) : max_num(a, b);
}

template <class T>
constexpr bool kIsFloat = T(0.5) != 0;

// In IEEE mode, which is every kernel's, a quiet NaN loses to a number and a signalling one wins.
template <class T>
T min(T a, T b) {
  if constexpr (kIsFloat<T>) return is_signalling(a) ? quiet(a) : is_signalling(b) ? quiet(b) : min_num(a, b);
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  if constexpr (kIsFloat<T>) return is_signalling(a) ? quiet(a) : is_signalling(b) ? quiet(b) : max_num(a, b);
  return a > b ? a : b;
}
template <class T>
T median(T a, T b, T c) {
  if (a != a || b != b || c != c) return min(min(a, b), c);
  const T top = max(max(a, b), c);
  return top == a ? max(b, c) : top == b ? max(a, c) : max(a, b);
}

// Conversions

inline float from_half(u32 half) {
  const u32 shifted = (half & 0x7fff) << 13;
  const u32 size = shifted >= 0x7c00 << 13 ? shifted | 0x7f800000 : bits(as_float(shifted) * 0x1p112f);
  return as_float((half & 0x8000) << 16 | size);
}

// Of OCP's E4M3, in the low byte.
inline u32 fp8_to_float_bits(u32 byte) {
  const u32 size = (byte & 0x7f) == 0x7f ? 0x7fc00000 : bits(256 * from_half((byte & 0x7f) << 7));
  return (byte & 0x80) << 24 | size;
}

inline u32 to_half(float x) {
  const i32 size = bits(abs(x));
  const u32 subnormal = bits(abs(x) + 0.5f) - bits(0.5f);
  const u32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const u32 large = size > 0x7f800000 ? 0x7e00 | (size >> 13 & 0x3ff) : 0x7c00;
  return (bits(x) >> 16 & 0x8000) | (size >= 0x477ff000 ? large : size < 0x38800000 ? subnormal : normal);
}

inline u32 to_half_toward_zero(float x) { return to_half(x) - (abs(from_half(to_half(x))) > abs(x)); }

inline u32 to_bfloat(float x) {
  return (x != x ? bits(quiet(x)) : bits(x) + 0x7fff + (bits(x) >> 16 & 1)) >> 16;
}

template <class T, int kBits>
T to_integer(double x) {
  return x != x ? 0 : T(saturated<T, kBits, double>(x));
}

// Such a float rounds to float16 as x itself would.
inline float rounded_to_odd(double x) {
  const float near = x;
  return x != x || near == x ? near : as_float((bits(near) - (abs(near) > abs(x))) | 1);
}

// Division. The manuals' pseudocode has signs and powers with which the compiler's sequence would overflow.
// These are those with which it gives IEEE's quotient, as it does on a card.

template <class T>
constexpr T kDivisionScale = sizeof(T) == 4 ? 0x1p64 : 0x1p128;

template <class T>
struct Scaled {
  T value;
  bool is_scaled;  // Whether the quotient is.
};

// `x` is the denominator or the numerator.
template <class T>
Scaled<T> division_scale(T x, T denominator, T numerator) {
  const T up = x * kDivisionScale<T>, down = x / kDivisionScale<T>;
  const int top = biased_exponent(numerator), bottom = biased_exponent(denominator);
  const bool tiny_quotient = !biased_exponent(numerator / denominator);
  if (numerator == 0 || denominator == 0) return {T(__builtin_nan("")), false};
  if (top - bottom >= (sizeof(T) == 4 ? 96 : 768)) return {x == denominator ? up : x, true};
  if (!bottom) return {up, false};
  if (!biased_exponent(1 / denominator))
    return {x == denominator || !tiny_quotient ? down : x, tiny_quotient};
  if (tiny_quotient) return {x == numerator ? up : x, true};
  return {top <= kFractionBits<T> + 1 ? up : x, false};
}

// Undoes the scaling of the quotient c, with one rounding.
template <class T>
T scaled_fma(T a, T b, T c) {
  constexpr T kScale = kDivisionScale<T>;
  const T sum = fma(a, b, c);
  if (biased_exponent(c) > kBias<T>) return sum * kScale;
  // A subnormal result is rounded again. Where the sum is a tie of that rounding, what it lost decides.
  const T result = sum / kScale, error = sum - result * kScale, lost = fma(a, b, c - sum);
  const bool is_tie = 2 * abs(error) == as_float(decltype(bits(c))(1)) * kScale;
  return is_tie && lost != 0 && is_negative(lost) == is_negative(error) ? (sum + error) / kScale : result;
}

template <class T>
T division_fixup(T quotient, T denominator, T numerator) {
  const auto is_regular = [](T x) { return x != 0 && __builtin_isfinite(x); };
  if (!is_regular(numerator) || !is_regular(denominator)) return numerator / denominator;
  const bool underflows =
      biased_exponent(numerator) - biased_exponent(denominator) < -kBias<T> - kFractionBits<T>;
  const T size = underflows ? 0 : __builtin_isfinite(quotient) ? abs(quotient) : T(__builtin_inf());
  return is_negative(numerator) != is_negative(denominator) ? -size : size;
}

}  // namespace isa
