// CUDA's intrinsics for floats and integers. None is less exact than NVIDIA documents it.
#pragma once

#include "arch/elementary.h"
#include "arch/quantized.h"
#include "cuda/math.h"
#include "cuda/vectors.h"

#if !KD_NVRTC
KD_DEVICE float __expf(float x) { return kd::fast_exp(x); }
KD_DEVICE float __exp10f(float x) { return kd::fast_exp2(x * 3.321928095f); }
KD_DEVICE float __logf(float x) { return logf(x); }
KD_DEVICE float __log2f(float x) { return log2f(x); }
KD_DEVICE float __log10f(float x) { return log10f(x); }
KD_DEVICE float __powf(float x, float y) { return exp2f(y * log2f(x)); }
KD_DEVICE float __sinf(float x) { return sinf(x); }
KD_DEVICE float __cosf(float x) { return cosf(x); }
KD_DEVICE float __tanf(float x) { return tanf(x); }
KD_DEVICE void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
KD_DEVICE float __saturatef(float x) { return fminf(fmaxf(x, 0.f), 1.f); }
KD_DEVICE float __fdividef(float a, float b) { return a / b; }
KD_DEVICE float fdividef(float a, float b) { return a / b; }
KD_DEVICE float __fadd_rn(float a, float b) { return kd::add_rn(a, b); }
KD_DEVICE float __fsub_rn(float a, float b) { return kd::sub_rn(a, b); }
KD_DEVICE float __fmul_rn(float a, float b) { return kd::mul_rn(a, b); }
KD_DEVICE float __fdiv_rn(float a, float b) { return kd::div_rn(a, b); }
KD_DEVICE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
KD_DEVICE float __frcp_rn(float x) { return 1 / x; }
KD_DEVICE float __fsqrt_rn(float x) { return sqrtf(x); }
KD_DEVICE float __frsqrt_rn(float x) { return rsqrt(double(x)); }

KD_DEVICE int __float_as_int(float x) { return kd::bit_cast<int>(x); }
KD_DEVICE unsigned __float_as_uint(float x) { return kd::bit_cast<unsigned>(x); }
KD_DEVICE float __int_as_float(int x) { return kd::bit_cast<float>(x); }
KD_DEVICE float __uint_as_float(unsigned x) { return kd::bit_cast<float>(x); }
KD_DEVICE long long __double_as_longlong(double x) { return kd::bit_cast<long long>(x); }
KD_DEVICE double __longlong_as_double(long long x) { return kd::bit_cast<double>(x); }
KD_DEVICE float __int2float_rn(int x) { return x; }
KD_DEVICE float __uint2float_rn(unsigned x) { return x; }
KD_DEVICE float __double2float_rn(double x) { return x; }

// These saturate, and NaN gives 0.
#define KD_TO_INTEGER(mode, rounded)                                                  \
  KD_DEVICE int __float2int_##mode(float x) {                                         \
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(rounded(x), -0x1p31f)); \
  }                                                                                   \
  KD_DEVICE unsigned __float2uint_##mode(float x) {                                   \
    return x >= 0x1p32f ? ~0u : unsigned(fmaxf(rounded(x), 0.f));                     \
  }
KD_TO_INTEGER(rn, rintf)
KD_TO_INTEGER(rz, truncf)
KD_TO_INTEGER(rd, floorf)
KD_TO_INTEGER(ru, ceilf)
#undef KD_TO_INTEGER

KD_DEVICE int __popc(unsigned x) { return __builtin_popcount(x); }
KD_DEVICE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
KD_DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
KD_DEVICE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
KD_DEVICE int __ffs(int x) { return __builtin_ffs(x); }
KD_DEVICE int __ffsll(long long x) { return __builtin_ffsll(x); }

KD_DEVICE unsigned __brev(unsigned x) {
  x = (x >> 1 & 0x55555555) | (x & 0x55555555) << 1;
  x = (x >> 2 & 0x33333333) | (x & 0x33333333) << 2;
  return __builtin_bswap32((x >> 4 & 0x0f0f0f0f) | (x & 0x0f0f0f0f) << 4);
}
KD_DEVICE unsigned long long __brevll(unsigned long long x) {
  return kd::u64(__brev(x)) << 32 | __brev(x >> 32);
}

KD_DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= unsigned(kd::u8((kd::u64(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7))) << 8 * i;
  return result;
}
KD_DEVICE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return kd::word_between(low, high, shift % 32);
}
KD_DEVICE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (kd::u64(high) << 32 | low) << shift % 32 >> 32;
}

KD_DEVICE unsigned umin(unsigned a, unsigned b) { return min(a, b); }
KD_DEVICE unsigned umax(unsigned a, unsigned b) { return max(a, b); }
KD_DEVICE int __mulhi(int a, int b) { return kd::i64(a) * b >> 32; }
KD_DEVICE unsigned __umulhi(unsigned a, unsigned b) { return kd::u64(a) * b >> 32; }
KD_DEVICE unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
KD_DEVICE int __mul24(int a, int b) {
  return unsigned(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8);
}
KD_DEVICE unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }

KD_DEVICE int __dp4a(int a, int b, int sum) { return kd::dot4(a, b, sum); }
KD_DEVICE unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
KD_DEVICE int __dp4a(char4 a, char4 b, int sum) {
  return __dp4a(kd::bit_cast<int>(a), kd::bit_cast<int>(b), sum);
}
KD_DEVICE unsigned __dp4a(uchar4 a, uchar4 b, unsigned sum) {
  return __dp4a(kd::bit_cast<unsigned>(a), kd::bit_cast<unsigned>(b), sum);
}

KD_DEVICE void __trap() { __builtin_trap(); }
#endif

// Hints to NVIDIA's caches. NVRTC's own overloads come before these, which serve the types that it lacks.
#define KD_LOAD(name)                  \
  template <class T>                   \
  KD_DEVICE T name(const T* address) { \
    return kd::load<T>(address);       \
  }
#define KD_STORE(name)                                    \
  template <class T>                                      \
  KD_DEVICE void name(T* address, kd::Exactly<T> value) { \
    kd::store(address, value);                            \
  }
// clang-format off
KD_LOAD(__ldg) KD_LOAD(__ldca) KD_LOAD(__ldcs) KD_STORE(__stcs) KD_STORE(__stwb)
#undef KD_LOAD
#undef KD_STORE
    // clang-format on
