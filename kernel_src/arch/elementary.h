// What traced Python functions compile to. Integers and NaN behave as in NumPy.
#pragma once

#include "arch/math.h"

namespace kd {

// Unlike min and max, these give NaN where either operand is NaN.
#if KD_NVIDIA && !KD_EMULATED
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

// Relative error 2^-22 + |x| * 2^-23.
KD_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }

// The error of fast_log2, and two roundings.
KD_DEVICE float fast_log(float x) { return fast_log2(x) * kLn2; }

// Relative error 2^-18. The closed form cancels near zero, where the series takes over.
KD_DEVICE float fast_tanh(float x) {
  const float closed = fma(-2.f, fast_rcp(fast_exp2(x * (2 * kLog2e)) + 1.f), 1.f);
  const float square = x * x;
  const float series = x * fma(square, fma(square, fma(square, -17.f / 315, 2.f / 15), -1.f / 3), 1.f);
  return square < 0.0625f ? series : closed;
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
