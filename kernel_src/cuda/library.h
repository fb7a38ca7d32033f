// What kernels take from the standard headers, which no run-time compiler has.
#pragma once

#include "cuda/math.h"
#if KD_EMULATED
#include <emu/cuda.h>
#endif

using size_t = decltype(sizeof(0));
using ptrdiff_t = long;
using intptr_t = long;
using uintptr_t = unsigned long;
using int8_t = kd::i8;
using int16_t = kd::i16;
using int32_t = kd::i32;
using int64_t = kd::i64;
using uint8_t = kd::u8;
using uint16_t = kd::u16;
using uint32_t = kd::u32;
using uint64_t = kd::u64;
using uint = unsigned;
using ushort = unsigned short;

#ifndef NULL
#define NULL nullptr
#endif
#define CHAR_BIT 8
#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-INT32_MAX - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295u
#define INT64_MIN (-INT64_MAX - 1)
#define INT64_MAX 9223372036854775807ll
#define UINT64_MAX 18446744073709551615ull
#define SIZE_MAX UINT64_MAX
#define INT_MIN INT32_MIN
#define INT_MAX INT32_MAX
#define UINT_MAX UINT32_MAX
#define LLONG_MIN INT64_MIN
#define LLONG_MAX INT64_MAX
#define ULLONG_MAX UINT64_MAX
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define FLT_EPSILON 0x1p-23f
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_EPSILON 0x1p-52
#if KD_NVRTC && __CUDACC_VER_MAJOR__ < 13  // It has no constant expression for these.
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#else
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.14159265f

#if KD_EMULATED
template <class... Values>
int printf(const char* format, Values... values) {
  return emu::print(format, values...);
}
#define assert(condition) ((condition) ? void() : emu::fail_assertion(#condition, __FILE__, __LINE__))

#elif !KD_NVRTC
#ifdef __HIPCC_RTC__
extern "C" __device__ int printf(const char* format, ...);
#else
__attribute__((unavailable("on AMD it needs ROCm's hiprtc; the emu targets print with none"))) __device__ int
printf(const char* format, ...);
#endif
#define assert(condition) ((condition) ? void() : __builtin_trap())
#endif

#if !KD_NVRTC
// On the emulator, byte by byte, so that the sanitizer sees them.
KD_DEVICE void* memcpy(void* to, const void* from, size_t size) {
  if (!KD_EMULATED) return __builtin_memcpy(to, from, size);
  for (size_t i = 0; i < size; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  return to;
}
KD_DEVICE void* memset(void* to, int value, size_t size) {
  for (size_t i = 0; i < size; ++i) static_cast<char*>(to)[i] = value;
  return to;
}
#endif

namespace std {

// clang-format off
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::size_t,
    ::ptrdiff_t, ::intptr_t, ::uintptr_t, ::printf, ::memcpy, ::memset;
using ::abs, ::fabs, ::min, ::max, ::fmin, ::fmax, ::fma, ::floor, ::ceil, ::trunc, ::round, ::rint, ::nearbyint,
    ::lrint, ::llrint, ::lround, ::llround, ::copysign, ::fmod, ::ldexp, ::frexp, ::sqrt, ::cbrt, ::hypot, ::pow,
    ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::erf, ::erfc, ::sin, ::cos, ::tan, ::asin, ::acos,
    ::atan, ::atan2, ::sinh, ::cosh, ::tanh, ::asinh, ::acosh, ::atanh, ::isnan, ::isinf, ::isfinite, ::signbit;
// clang-format on

template <class T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
  KD_DEVICE constexpr operator T() const { return kValue; }
};
template <bool kValue>
using bool_constant = integral_constant<bool, kValue>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
template <class A, class B>
inline constexpr bool is_same_v = kd::kSame<A, B>;
template <class A, class B>
struct is_same : bool_constant<is_same_v<A, B>> {};
template <class T>
inline constexpr bool is_floating_point_v =
    kd::kSame<const T, const float> || kd::kSame<const T, const double>;
template <bool kHolds, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool kHolds, class T = void>
using enable_if_t = typename enable_if<kHolds, T>::type;
template <bool kFirst, class A, class B>
using conditional_t = kd::Either<kFirst, A, B>;

// Of integers, float and double.
template <class T>
struct numeric_limits {
  static KD_DEVICE constexpr T max() {
    if constexpr (kd::kIsInteger<T>)
      return T(kd::Unsigned<sizeof(T)>(-1) >> (T(-1) < T(0)));
    else
      return sizeof(T) == 4 ? FLT_MAX : DBL_MAX;
  }
  static KD_DEVICE constexpr T lowest() { return T(-max() - kd::kIsInteger<T>); }
  static KD_DEVICE constexpr T min() {
    return kd::kIsInteger<T> ? lowest() : T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN);
  }
  static KD_DEVICE constexpr T epsilon() { return T(sizeof(T) == 4 ? FLT_EPSILON : DBL_EPSILON); }
  static KD_DEVICE constexpr T infinity() { return kd::kIsInteger<T> ? T(0) : T(INFINITY); }
  static KD_DEVICE constexpr T quiet_NaN() { return kd::kIsInteger<T> ? T(0) : T(NAN); }
};

}  // namespace std
