// float4 and its kin.
#pragma once

#include "cuda/keywords.h"

#if KD_NVRTC
#define KD_DEFINE_VECTORS(name, T)
#else
#define KD_DEFINE_VECTORS(name, T)                                              \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  KD_DEVICE name##1 make_##name##1(T x) { return {x}; }                         \
  KD_DEVICE name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  KD_DEVICE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  KD_DEVICE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#endif

KD_DEFINE_VECTORS(char, signed char)
KD_DEFINE_VECTORS(uchar, unsigned char)
KD_DEFINE_VECTORS(short, short)
KD_DEFINE_VECTORS(ushort, unsigned short)
KD_DEFINE_VECTORS(int, int)
KD_DEFINE_VECTORS(uint, unsigned)
KD_DEFINE_VECTORS(long, long)
KD_DEFINE_VECTORS(ulong, unsigned long)
KD_DEFINE_VECTORS(longlong, long long)
KD_DEFINE_VECTORS(ulonglong, unsigned long long)
KD_DEFINE_VECTORS(float, float)
KD_DEFINE_VECTORS(double, double)
#undef KD_DEFINE_VECTORS

#if !KD_NVRTC
struct dim3 {
  unsigned x, y, z;
  KD_DEVICE constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  KD_DEVICE constexpr dim3(uint3 sizes) : x(sizes.x), y(sizes.y), z(sizes.z) {}
  KD_DEVICE constexpr operator uint3() const { return {x, y, z}; }
};
#endif
