// half, __nv_bfloat16 and their pairs. An operation on one is done in float and rounded, which gives the
// same.
#pragma once

#include "arch/pairs.h"
#include "cuda/intrinsics.h"

namespace kd::cuda {

// Storage is f16 or bf16.
template <class Storage>
struct Half : Storage {
  Half() = default;
  KD_DEVICE Half(Storage value) : Storage(value) {}
  // From any number. What the wrapper passes as one converts to float.
  template <class Number, class = decltype(float(*static_cast<Number*>(nullptr)))>
  KD_DEVICE Half(Number value) : Storage(from_float<Storage>(float(value))) {}

  KD_DEVICE operator float() const { return to_float(Storage{this->bits}); }
  KD_DEVICE Half operator-() const { return Storage{u16(this->bits ^ 0x8000)}; }
  KD_DEVICE Half& operator+=(Half other) { return *this = *this + other; }
  KD_DEVICE Half& operator-=(Half other) { return *this = *this - other; }
  KD_DEVICE Half& operator*=(Half other) { return *this = *this * other; }
  KD_DEVICE Half& operator/=(Half other) { return *this = *this / other; }
};

template <class Storage>
struct alignas(4) Half2 {
  Half<Storage> x, y;

  Half2() = default;
  KD_DEVICE Half2(Half<Storage> x, Half<Storage> y) : x(x), y(y) {}

  KD_DEVICE Half2 operator-() const { return {-x, -y}; }
  KD_DEVICE Half2& operator+=(Half2 other) { return *this = *this + other; }
  KD_DEVICE Half2& operator-=(Half2 other) { return *this = *this - other; }
  KD_DEVICE Half2& operator*=(Half2 other) { return *this = *this * other; }
  KD_DEVICE Half2& operator/=(Half2 other) { return *this = *this / other; }
};

template <class S>
KD_DEVICE Half2<S> __hfma2(Half2<S> a, Half2<S> b, Half2<S> c) {
  return bit_cast<Half2<S>>(fma2<S>(bit_cast<u32>(a), bit_cast<u32>(b), bit_cast<u32>(c)));
}

// An operator, and its intrinsic for one value and for a pair.
#define KD_ARITHMETIC(op, name, name2, ...)                \
  template <class S>                                       \
  KD_DEVICE Half<S> operator op(Half<S> a, Half<S> b) {    \
    return float(a) op float(b);                           \
  }                                                        \
  template <class S>                                       \
  KD_DEVICE Half2<S> operator op(Half2<S> a, Half2<S> b) { \
    return __VA_ARGS__;                                    \
  }                                                        \
  template <class S>                                       \
  KD_DEVICE Half<S> name(Half<S> a, Exactly<Half<S>> b) {  \
    return a op b;                                         \
  }                                                        \
  template <class S>                                       \
  KD_DEVICE Half2<S> name2(Half2<S> a, Half2<S> b) {       \
    return a op b;                                         \
  }
KD_ARITHMETIC(+, __hadd, __hadd2, __hfma2(a, Half2<S>(1.f, 1.f), b))
KD_ARITHMETIC(-, __hsub, __hsub2, __hfma2(b, Half2<S>(-1.f, -1.f), a))
KD_ARITHMETIC(*, __hmul, __hmul2, __hfma2(a, b, Half2<S>(-0.f, -0.f)))
KD_ARITHMETIC(/, __hdiv, __h2div, Half2<S>(a.x / b.x, a.y / b.y))
#undef KD_ARITHMETIC

template <class S>
KD_DEVICE Half<S> __hfma(Half<S> a, Exactly<Half<S>> b, Exactly<Half<S>> c) {
  return __hfma2(Half2<S>(a, a), Half2<S>(b, b), Half2<S>(c, c)).x;
}

// A function of the floats `x`, or `a` and `b`, for one value and for a pair.
#define KD_UNARY(name, name2, result)       \
  template <class S>                        \
  KD_DEVICE Half<S> name(Half<S> value) {   \
    const float x = value;                  \
    return result;                          \
  }                                         \
  template <class S>                        \
  KD_DEVICE Half2<S> name2(Half2<S> pair) { \
    return {name(pair.x), name(pair.y)};    \
  }
#define KD_BINARY(name, name2, Result, result)                 \
  template <class S>                                           \
  KD_DEVICE Result name(Half<S> one, Exactly<Half<S>> other) { \
    const float a = one, b = other;                            \
    return result;                                             \
  }                                                            \
  template <class S>                                           \
  KD_DEVICE Half2<S> name2(Half2<S> a, Half2<S> b) {           \
    return {name(a.x, b.x), name(a.y, b.y)};                   \
  }
KD_UNARY(__hneg, __hneg2, -x)
KD_UNARY(__habs, __habs2, fabsf(x))
KD_UNARY(hrcp, h2rcp, 1 / x)
KD_UNARY(hsqrt, h2sqrt, sqrtf(x))
KD_UNARY(hrsqrt, h2rsqrt, rsqrtf(x))
KD_UNARY(hexp, h2exp, expf(x))
KD_UNARY(hexp2, h2exp2, exp2f(x))
KD_UNARY(hlog, h2log, logf(x))
KD_UNARY(hlog2, h2log2, log2f(x))
KD_UNARY(hsin, h2sin, sinf(x))
KD_UNARY(hcos, h2cos, cosf(x))
KD_UNARY(htanh, h2tanh, tanhf(x))
KD_UNARY(hfloor, h2floor, floorf(x))
KD_UNARY(hceil, h2ceil, ceilf(x))
KD_UNARY(htrunc, h2trunc, truncf(x))
KD_UNARY(hrint, h2rint, rintf(x))
KD_BINARY(__hmin, __hmin2, Half<S>, fminf(a, b))
KD_BINARY(__hmax, __hmax2, Half<S>, fmaxf(a, b))
KD_BINARY(__heq, __heq2, bool, a == b)
KD_BINARY(__hne, __hne2, bool, a<b || a> b)
KD_BINARY(__hlt, __hlt2, bool, a < b)
KD_BINARY(__hle, __hle2, bool, a <= b)
KD_BINARY(__hgt, __hgt2, bool, a > b)
KD_BINARY(__hge, __hge2, bool, a >= b)
#undef KD_UNARY
#undef KD_BINARY

template <class S>
KD_DEVICE bool __hisnan(Half<S> x) {
  return isnan(float(x));
}
template <class S>
KD_DEVICE int __hisinf(Half<S> x) {
  return (float(x) == infinity()) - (float(x) == -infinity());
}
template <class S>
KD_DEVICE float __low2float(Half2<S> pair) {
  return pair.x;
}
template <class S>
KD_DEVICE float __high2float(Half2<S> pair) {
  return pair.y;
}
template <class S>
KD_DEVICE Half2<S> __lowhigh2highlow(Half2<S> pair) {
  return {pair.y, pair.x};
}

}  // namespace kd::cuda

using __half = kd::cuda::Half<kd::f16>;
using __half2 = kd::cuda::Half2<kd::f16>;
using __nv_bfloat16 = kd::cuda::Half<kd::bf16>;
using __nv_bfloat162 = kd::cuda::Half2<kd::bf16>;
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
using __hip_bfloat16 = __nv_bfloat16;
using __hip_bfloat162 = __nv_bfloat162;

// The functions with the type's word in their names.
#define KD_CONVERSIONS(word, One, Two, S)                                                                 \
  KD_DEVICE One __float2##word(float x) { return x; }                                                     \
  KD_DEVICE One __float2##word##_rn(float x) { return x; }                                                \
  KD_DEVICE One __int2##word##_rn(int x) { return x; }                                                    \
  KD_DEVICE float __##word##2float(One x) { return x; }                                                   \
  KD_DEVICE int __##word##2int_rn(One x) { return __float2int_rn(x); }                                    \
  KD_DEVICE int __##word##2int_rz(One x) { return __float2int_rz(x); }                                    \
  KD_DEVICE unsigned short __##word##_as_ushort(One x) { return x.bits; }                                 \
  KD_DEVICE short __##word##_as_short(One x) { return x.bits; }                                           \
  KD_DEVICE One __ushort_as_##word(unsigned short bits) { return S{bits}; }                               \
  KD_DEVICE One __short_as_##word(short bits) { return S{kd::u16(bits)}; }                                \
  KD_DEVICE One __low2##word(Two pair) { return pair.x; }                                                 \
  KD_DEVICE One __high2##word(Two pair) { return pair.y; }                                                \
  KD_DEVICE Two make_##word##2(One x, One y) { return {x, y}; }                                           \
  KD_DEVICE Two __halves2##word##2(One x, One y) { return {x, y}; }                                       \
  KD_DEVICE Two __##word##2##word##2(One x) { return {x, x}; }                                            \
  KD_DEVICE Two __floats2##word##2_rn(float x, float y) { return kd::bit_cast<Two>(kd::pack2<S>(x, y)); } \
  KD_DEVICE Two __float2##word##2_rn(float x) { return __floats2##word##2_rn(x, x); }                     \
  KD_DEVICE Two __float22##word##2_rn(float2 pair) { return __floats2##word##2_rn(pair.x, pair.y); }      \
  KD_DEVICE float2 __##word##22float2(Two pair) { return {pair.x, pair.y}; }
KD_CONVERSIONS(half, __half, __half2, kd::f16)
KD_CONVERSIONS(bfloat16, __nv_bfloat16, __nv_bfloat162, kd::bf16)
#undef KD_CONVERSIONS
