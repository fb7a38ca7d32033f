// The C library's functions, for float and double, each within a few units in the last place. An integer
// argument counts as a double. NVRTC and the host have a library; AMD's compilers may have none.
#pragma once

#include "arch/math.h"
#if KD_AMD && !KD_EMULATED
#include "arch/transcendental_amd.h"
#endif

#if KD_NVIDIA && !KD_EMULATED
#define KD_BUILTIN(name) ::name
#else
#define KD_BUILTIN(name) __builtin_##name
#endif

// Templates, so that after `using namespace kd` a call is not ambiguous: it takes NVRTC's, which is the same.
#define KD_UNARY(name, single, wide)          \
  template <class T>                          \
  KD_DEVICE auto name(T x) {                  \
    if constexpr (kSame<decltype(+x), float>) \
      return float(single(float(x)));         \
    else                                      \
      return wide(double(x));                 \
  }
#define KD_BINARY(name, single, wide)            \
  template <class A, class B>                    \
  KD_DEVICE auto name(A a, B b) {                \
    if constexpr (kSame<decltype(a + b), float>) \
      return float(single(float(a), float(b)));  \
    else                                         \
      return wide(double(a), double(b));         \
  }

// What every compiler has, and what AMD's lack.
#define KD_EVERYWHERE(arity, name) arity(name, KD_BUILTIN(name##f), KD_BUILTIN(name))
#if KD_AMD && !KD_EMULATED
#define KD_LIBRARY(arity, name) arity(name, amd::name, amd::name)
#else
#define KD_LIBRARY KD_EVERYWHERE
#endif

namespace kd {

KD_EVERYWHERE(KD_UNARY, floor)
KD_EVERYWHERE(KD_UNARY, ceil)
KD_EVERYWHERE(KD_UNARY, trunc)
KD_EVERYWHERE(KD_UNARY, round)
KD_EVERYWHERE(KD_UNARY, fabs)
KD_EVERYWHERE(KD_BINARY, fmin)
KD_EVERYWHERE(KD_BINARY, fmax)
KD_EVERYWHERE(KD_BINARY, copysign)
KD_LIBRARY(KD_UNARY, exp)
KD_LIBRARY(KD_UNARY, exp2)
KD_LIBRARY(KD_UNARY, expm1)
KD_LIBRARY(KD_UNARY, log)
KD_LIBRARY(KD_UNARY, log2)
KD_LIBRARY(KD_UNARY, log10)
KD_LIBRARY(KD_UNARY, log1p)
KD_LIBRARY(KD_UNARY, cbrt)
KD_LIBRARY(KD_UNARY, sin)
KD_LIBRARY(KD_UNARY, cos)
KD_LIBRARY(KD_UNARY, tan)
KD_LIBRARY(KD_UNARY, asin)
KD_LIBRARY(KD_UNARY, acos)
KD_LIBRARY(KD_UNARY, atan)
KD_LIBRARY(KD_UNARY, sinh)
KD_LIBRARY(KD_UNARY, cosh)
KD_LIBRARY(KD_UNARY, tanh)
KD_LIBRARY(KD_UNARY, asinh)
KD_LIBRARY(KD_UNARY, acosh)
KD_LIBRARY(KD_UNARY, atanh)
KD_LIBRARY(KD_UNARY, erf)
KD_LIBRARY(KD_UNARY, erfc)
KD_LIBRARY(KD_BINARY, pow)
KD_LIBRARY(KD_BINARY, atan2)
KD_LIBRARY(KD_BINARY, hypot)
KD_LIBRARY(KD_BINARY, fmod)

#if KD_NVIDIA && !KD_EMULATED
KD_EVERYWHERE(KD_UNARY, rsqrt)
KD_EVERYWHERE(KD_UNARY, exp10)
#elif KD_EMULATED
KD_UNARY(rsqrt, 1 / __builtin_sqrt, 1 / __builtin_sqrt)
template <class T>
KD_DEVICE auto exp10(T x) {
  return decltype(exp(x))(pow(10., x));
}
#else
KD_LIBRARY(KD_UNARY, rsqrt)
KD_LIBRARY(KD_UNARY, exp10)
#endif

}  // namespace kd

#undef KD_BUILTIN
#undef KD_UNARY
#undef KD_BINARY
#undef KD_EVERYWHERE
#undef KD_LIBRARY
