// Scalar arithmetic. The `fast_` functions are single hardware instructions: good to about 2^-22
// (absolute for fast_log2 near 1, else relative), and free to flush subnormals to zero.
#pragma once

#include "arch/types.h"

namespace kd {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

KD_DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
KD_DEVICE float not_a_number() { return bit_cast<float>(0x7fc00000u); }

template <class T>
KD_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
KD_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
KD_DEVICE constexpr T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}
template <class T>
KD_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

#if KD_NVIDIA && !KD_EMULATED
#define KD_UNARY(name, instruction)                 \
  KD_DEVICE float name(float x) {                   \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
KD_UNARY(fast_exp2, "ex2.approx.ftz.f32")
KD_UNARY(fast_log2, "lg2.approx.ftz.f32")
KD_UNARY(fast_rcp, "rcp.approx.ftz.f32")
KD_UNARY(fast_rsqrt, "rsqrt.approx.ftz.f32")
#undef KD_UNARY
#define KD_BUILTIN(name) ::name

#else
#if KD_EMULATED
KD_DEVICE float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0.f, x) : x; }
KD_DEVICE float fast_exp2(float x) { return flush(__builtin_exp2f(x)); }
KD_DEVICE float fast_log2(float x) { return __builtin_log2f(flush(x)); }
KD_DEVICE float fast_rcp(float x) { return flush(1.f / flush(x)); }
KD_DEVICE float fast_rsqrt(float x) { return 1.f / __builtin_sqrtf(flush(x)); }
#else
KD_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
KD_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
KD_DEVICE float fast_rcp(float x) { return __builtin_amdgcn_rcpf(x); }
KD_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
#endif
#define KD_BUILTIN(name) __builtin_##name
#endif

// NVRTC has global functions of these names. Ours are templates, so that after `using namespace kd` a call
// is not ambiguous: it takes NVRTC's, which gives the same. Here min and max ignore an operand that is NaN.
template <int = 0>
KD_DEVICE float min(float a, float b) {
  return KD_BUILTIN(fminf)(a, b);
}
template <int = 0>
KD_DEVICE float max(float a, float b) {
  return KD_BUILTIN(fmaxf)(a, b);
}
// Of two types, in the one that arithmetic gives.
template <int = 0, class A, class B>
KD_DEVICE auto min(A a, B b) {
  return min(decltype(a + b)(a), decltype(a + b)(b));
}
template <int = 0, class A, class B>
KD_DEVICE auto max(A a, B b) {
  return max(decltype(a + b)(a), decltype(a + b)(b));
}
template <class T>
KD_DEVICE T abs(T x) {
  if constexpr (kSame<T, float>)
    return KD_BUILTIN(fabsf)(x);
  else if constexpr (kSame<T, double>)
    return KD_BUILTIN(fabs)(x);
  else
    return x > 0 ? x : T(0 - x);
}
KD_DEVICE bool is_finite(float x) { return abs(x) < infinity(); }
template <class A, class B, class C>
KD_DEVICE auto fma(A a, B b, C c) {
  if constexpr (kSame<decltype(a * b + c), double>)
    return KD_BUILTIN(fma)(double(a), double(b), double(c));
  else
    return KD_BUILTIN(fmaf)(float(a), float(b), float(c));
}
template <class T>
KD_DEVICE auto sqrt(T x) {
  if constexpr (kSame<T, double>)
    return KD_BUILTIN(sqrt)(x);
  else
    return KD_BUILTIN(sqrtf)(float(x));
}
template <class T>
KD_DEVICE auto rint(T x) {
  if constexpr (kSame<T, double>)
    return KD_BUILTIN(rint)(x);
  else
    return KD_BUILTIN(rintf)(float(x));
}
#undef KD_BUILTIN

// Division by a number that the host knows. Exact for numerators from 0 to 2^31 - 1.
struct Divisor {
  i32 value;
  u32 multiplier;
  u32 shift;

  KD_DEVICE int divide(int n) const { return int((u32(u64(u32(n)) * multiplier >> 32) + u32(n)) >> shift); }
};

}  // namespace kd
