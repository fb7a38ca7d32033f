// What traced Python functions compile to. Integers and NaN behave as in NumPy.
#pragma once

#include "arch/math.h"

namespace kd {

// Unlike min and max, these give NaN where either operand is NaN.
#if KD_SM >= 80 && !KD_EMULATED
KD_DEVICE float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}
KD_DEVICE float min_or_nan(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}
#else
KD_DEVICE float max_or_nan(float a, float b) { return ((a > b) | (a != a)) ? a : b; }
KD_DEVICE float min_or_nan(float a, float b) { return ((a < b) | (a != a)) ? a : b; }
#endif

// Each is rounded to nearest on its own. The compilers would fuse a plain product with the sum after it.
#if KD_NVIDIA && !KD_EMULATED
KD_DEVICE float add_rn(float a, float b) { return __fadd_rn(a, b); }
KD_DEVICE float sub_rn(float a, float b) { return __fsub_rn(a, b); }
KD_DEVICE float mul_rn(float a, float b) { return __fmul_rn(a, b); }
KD_DEVICE float div_rn(float a, float b) { return a / b; }
#else
#if KD_EMULATED
#define KD_UNFUSED  // The emulator compiles without contraction.
#else
#define KD_UNFUSED _Pragma("clang fp contract(off)")
#endif
KD_DEVICE float add_rn(float a, float b) { KD_UNFUSED return a + b; }
KD_DEVICE float sub_rn(float a, float b) { KD_UNFUSED return a - b; }
KD_DEVICE float mul_rn(float a, float b) { KD_UNFUSED return a * b; }
KD_DEVICE float div_rn(float a, float b) { KD_UNFUSED return a / b; }
#undef KD_UNFUSED
#endif

constexpr float kSmallestNormal = 0x1p-126f;

// Relative error 2^-22 + |x| * 2^-23. A subnormal result is zero.
KD_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }

// The `approx_` functions scale subnormals into the range of the hardware's instructions.
// This one has the error of fast_exp.
KD_DEVICE float approx_exp(float x) {
  const float exponent = mul_rn(x, kLog2e);
  const bool tiny = exponent < -126.f;
  const float power = fast_exp2(tiny ? exponent + 32.f : exponent);
  return tiny ? mul_rn(power, 0x1p-32f) : power;
}

// The error of fast_log2, and three roundings. That error is absolute, so near 1 a series takes over.
KD_DEVICE float approx_log(float x) {
  const bool tiny = x < kSmallestNormal;
  const float scaled = fast_log2(tiny ? x * 0x1p32f : x);
  const float f = sub_rn(x, 1.f);
  const float tail = fma(f, fma(f, fma(f, fma(f, -1.f / 6, 0.2f), -0.25f), 1.f / 3), -0.5f);
  return abs(f) < 0.0625f ? fma(f * f, tail, f) : mul_rn(tiny ? scaled - 32.f : scaled, kLn2);
}

// The error of fast_rsqrt.
KD_DEVICE float approx_rsqrt(float x) {
  const bool tiny = x < kSmallestNormal;
  const float root = fast_rsqrt(tiny ? x * 0x1p32f : x);
  return tiny ? root * 0x1p16f : root;
}

// Relative error 2^-18. The closed form cancels near zero, where the series takes over.
KD_DEVICE float fast_tanh(float x) {
  const float closed = fma(-2.f, fast_rcp(fast_exp2(x * (2 * kLog2e)) + 1.f), 1.f);
  const float square = x * x;
  const float series = x * fma(square, fma(square, fma(square, -17.f / 315, 2.f / 15), -1.f / 3), 1.f);
  return square < 0.0625f ? series : closed;
}

// Powers are good to 2^-40 before their one rounding, so one that float32 holds is exact.
template <int kExponent>
KD_DEVICE float integer_power(float x) {
  double product = 1, square = x;
  KD_UNROLL
  for (int bits = kExponent < 0 ? -kExponent : kExponent; bits; bits /= 2) {
    if (bits % 2) product *= square;
    square *= square;
  }
  return float(kExponent < 0 ? 1 / product : product);
}

// Of a positive, finite x. With x = m * 2^e and m near 1, log(m) is 2 atanh((m - 1) / (m + 1)).
KD_DEVICE double wide_log2(double x) {
  const i64 bits = bit_cast<i64>(x);
  const int e = int((bits - bit_cast<i64>(0.7071067811865476)) >> 52);
  const double m = bit_cast<double>(bits - e * (i64(1) << 52)), s = (m - 1) / (m + 1);
  double series = 0;
  KD_UNROLL
  for (int k = 19; k > 0; k -= 2) series = fma(series, s * s, 1. / k);
  return fma(s * series, 2 * 1.4426950408889634, double(e));
}

// Of an x between -1000 and 1000.
KD_DEVICE double wide_exp2(double x) {
  const double whole = rint(x), rest = (x - whole) * 0.6931471805599453;
  double series = 0, coefficient = 1. / 39916800;  // Of the 11th power.
  KD_UNROLL
  for (int k = 11; k > 0; --k) {
    series = (series + coefficient) * rest;
    coefficient *= k;
  }
  return (series + 1) * bit_cast<double>(i64(int(whole) + 1023) << 52);
}

// With the special cases of C's pow.
KD_DEVICE float real_power(float x, float y) {
  const float size = abs(x);
  const double exponent = size == 0.f ? -1e300 : size == infinity() ? 1e300 : wide_log2(size);
  const float magnitude = size == 1.f ? 1.f : float(wide_exp2(min(max(exponent * y, -200.), 200.)));
  const bool whole = rint(y) == y, odd = whole & (rint(0.5f * y) != 0.5f * y);
  const bool undefined = (x != x) | (y != y) | ((x < 0.f) & (size != infinity()) & !whole);
  if ((x == 1.f) | (y == 0.f)) return 1.f;
  return undefined ? not_a_number() : (odd & (bit_cast<int>(x) < 0)) ? -magnitude : magnitude;
}

// The remainder has the divisor's sign, and the quotient rounds down. Division by zero gives zero.
template <class T>
KD_DEVICE T floor_modulo(T a, T b) {
  if (b > 0 && (b & (b - 1)) == 0) return a & (b - 1);
  if (b == 0 || b == -1) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
KD_DEVICE T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (b == -1) return T(0 - u64(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

}  // namespace kd
