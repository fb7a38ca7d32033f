// Number types and small vectors. The run-time compilers have no standard headers.
#pragma once

#include "arch/target.h"

namespace kd {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Storage only, so that no arithmetic happens in 16 bits by accident.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
// OCP's E4M3, on every vendor: no infinities, and NaN where all seven low bits are set.
struct fp8 {
  u8 bits;
};

// N values that move as one access (several above 16 bytes). N * sizeof(T) is a power of two.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T values[N];
  KD_DEVICE T& operator[](int i) { return values[i]; }
  KD_DEVICE const T& operator[](int i) const { return values[i]; }
};

// Describes a tensor to TMA; the backend fills it in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class T>
inline constexpr bool kIsInteger = T(0.5) == 0 || kSame<T, bool>;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

// As a parameter's type, it takes no part in deducing T.
template <class T>
using Exactly = Either<true, T, T>;

template <int kBytes>
using Unsigned = Either<kBytes <= 2, Either<kBytes == 1, u8, u16>, Either<kBytes == 4, u32, u64>>;

// Type number kIndex of a list.
template <int kIndex, class First, class... Rest>
struct NthOf : NthOf<kIndex - 1, Rest...> {};
template <class First, class... Rest>
struct NthOf<0, First, Rest...> {
  using Type = First;
};
template <int kIndex, class... Types>
using Nth = typename NthOf<kIndex, Types...>::Type;

template <class To, class From>
KD_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
#if KD_NVIDIA && !KD_EMULATED
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

}  // namespace kd
