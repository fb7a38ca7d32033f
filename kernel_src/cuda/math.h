// CUDA's math functions, under their C names and as C++ overloads.
#pragma once

#include "arch/transcendental.h"
#include "cuda/keywords.h"

#if !KD_NVRTC
#define KD_UNARY(name) \
  using kd::name;      \
  KD_DEVICE float name##f(float x) { return kd::name(x); }
#define KD_BINARY(name) \
  using kd::name;       \
  KD_DEVICE float name##f(float a, float b) { return kd::name(a, b); }

// clang-format off
KD_UNARY(floor) KD_UNARY(ceil) KD_UNARY(trunc) KD_UNARY(round) KD_UNARY(rint) KD_UNARY(fabs)
KD_UNARY(sqrt) KD_UNARY(rsqrt) KD_UNARY(cbrt) KD_UNARY(erf) KD_UNARY(erfc)
KD_UNARY(exp) KD_UNARY(exp2) KD_UNARY(exp10) KD_UNARY(expm1)
KD_UNARY(log) KD_UNARY(log2) KD_UNARY(log10) KD_UNARY(log1p)
KD_UNARY(sin) KD_UNARY(cos) KD_UNARY(tan) KD_UNARY(asin) KD_UNARY(acos) KD_UNARY(atan)
KD_UNARY(sinh) KD_UNARY(cosh) KD_UNARY(tanh) KD_UNARY(asinh) KD_UNARY(acosh) KD_UNARY(atanh)
KD_BINARY(fmin) KD_BINARY(fmax) KD_BINARY(copysign)
KD_BINARY(pow) KD_BINARY(atan2) KD_BINARY(hypot) KD_BINARY(fmod)
#undef KD_UNARY
#undef KD_BINARY

using kd::abs, kd::fma, kd::max, kd::min;
// clang-format on

// No templates, as in CUDA, so that they come before a file's own template of that name.
#define KD_EXTREMES(T)                                          \
  KD_DEVICE constexpr T min(T a, T b) { return kd::min(a, b); } \
  KD_DEVICE constexpr T max(T a, T b) { return kd::max(a, b); }
KD_EXTREMES(int)
KD_EXTREMES(unsigned)
#undef KD_EXTREMES
KD_DEVICE float min(float a, float b) { return fminf(a, b); }
KD_DEVICE float max(float a, float b) { return fmaxf(a, b); }

KD_DEVICE float fmaf(float a, float b, float c) { return fma(a, b, c); }
KD_DEVICE long labs(long x) { return abs(x); }
KD_DEVICE long long llabs(long long x) { return abs(x); }
KD_DEVICE float ldexpf(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
KD_DEVICE float frexpf(float x, int* exponent) { return __builtin_frexpf(x, exponent); }
KD_DEVICE float ldexp(float x, int exponent) { return ldexpf(x, exponent); }
KD_DEVICE float frexp(float x, int* exponent) { return frexpf(x, exponent); }
KD_DEVICE double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
KD_DEVICE double frexp(double x, int* exponent) { return __builtin_frexp(x, exponent); }

// The C name for a float, and a template for any number.
#define KD_DERIVED(name, ...) \
  template <class T>          \
  KD_DEVICE auto name(T x) {  \
    return __VA_ARGS__;       \
  }                           \
  KD_DEVICE auto name##f(float x) { return name(x); }
KD_DERIVED(nearbyint, rint(x))
KD_DERIVED(lrint, long(rint(x)))
KD_DERIVED(llrint, kd::i64(rint(x)))
KD_DERIVED(lround, long(round(x)))
KD_DERIVED(llround, kd::i64(round(x)))
KD_DERIVED(normcdf, decltype(erf(x))(0.5 * erfc(-0.7071067811865476 * x)))
#undef KD_DERIVED

template <class T>
KD_DEVICE void sincos(kd::Exactly<T> x, T* sine, T* cosine) {
  *sine = sin(x), *cosine = cos(x);
}
KD_DEVICE void sincosf(float x, float* sine, float* cosine) { sincos(x, sine, cosine); }

template <class T>
KD_DEVICE bool isnan(T x) {
  return __builtin_isnan(+x);
}
template <class T>
KD_DEVICE bool isinf(T x) {
  return __builtin_isinf(+x);
}
template <class T>
KD_DEVICE bool isfinite(T x) {
  return __builtin_isfinite(+x);
}
template <class T>
KD_DEVICE bool signbit(T x) {
  return __builtin_signbit(+x);
}
#endif
