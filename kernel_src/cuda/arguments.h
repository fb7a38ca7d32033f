// Calls a user's `__global__` function with a launch's parameters. The compiler checks each type.
#pragma once

#include "cuda/half.h"
#include "cuda/library.h"

namespace kd::cuda {

template <class T>
struct Bare {
  using Type = T;
};
template <class T>
struct Bare<const T> : Bare<T> {};
template <class T>
struct Bare<volatile T> : Bare<T> {};
template <class T>
struct Bare<const volatile T> : Bare<T> {};

// The type under which arch/ knows the elements that a T points to.
template <class T, class = void>
struct ElementOf {
  using Type = T;
};
template <class Storage>
struct ElementOf<Half<Storage>> : ElementOf<Storage> {};
template <class T, int N>
struct ElementOf<Vec<T, N>> : ElementOf<T> {};
template <class Vector>
struct ElementOf<Vector, decltype(void(Vector::x))> : ElementOf<decltype(Vector::x)> {};
template <>
struct ElementOf<char> : ElementOf<i8> {};
template <>
struct ElementOf<long> : ElementOf<i64> {};
template <>
struct ElementOf<unsigned long> : ElementOf<u64> {};

template <class Pointer, class T>
inline constexpr bool kPointsTo = false;
template <class Pointee, class T>
inline constexpr bool kPointsTo<Pointee*, T> =
    kSame<typename Bare<Pointee>::Type, void> ||
    kSame<typename ElementOf<typename Bare<Pointee>::Type>::Type, typename ElementOf<T>::Type>;

template <class T>
inline constexpr bool kIsReal =
    kSame<T, float> || kSame<T, double> || kSame<T, half> || kSame<T, nv_bfloat16>;
template <class T, class = void>
inline constexpr bool kIsWhole = false;
template <class T>
inline constexpr bool kIsWhole<T, decltype(void(T() % 2))> = true;

// Whether a T takes a number that is known to fit a Range. For a T of under 32 bits, `convert` looks again.
template <class T, class Range, bool kIsNegative>
KD_DEVICE constexpr bool takes() {
  if constexpr (!kIsWhole<T> || kSame<Range, double>) {
    return kIsReal<T>;
  } else if constexpr (T(-1) > T(0)) {
    return !kIsNegative && sizeof(Range) <= max(sizeof(T), sizeof(int));
  } else {
    return kSame<Range, int> || (sizeof(T) == 8 && !kSame<Range, u64>);
  }
}

}  // namespace kd::cuda

// Each argument has a type of its own, which converts to its parameter's type or says why it cannot.
#define KD_TENSOR(Name, Element, problem)                      \
  struct Name {                                                \
    Element* value;                                            \
    template <class T>                                         \
    KD_DEVICE operator T() const {                             \
      static_assert(kd::cuda::kPointsTo<T, Element>, problem); \
      if constexpr (kd::cuda::kPointsTo<T, Element>)           \
        return (T)value;                                       \
      else                                                     \
        return T();                                            \
    }                                                          \
  };

#define KD_MATRIX(Name, Matrix, problem)                                           \
  struct Name {                                                                    \
    Matrix value;                                                                  \
    template <class T>                                                             \
    KD_DEVICE operator T() const {                                                 \
      static_assert(kd::kSame<typename kd::cuda::Bare<T>::Type, Matrix>, problem); \
      return *(const T*)&value;                                                    \
    }                                                                              \
  };

#define KD_NUMBER(Name, Range, is_negative, problem)                    \
  struct Name {                                                         \
    Range value;                                                        \
    template <class T>                                                  \
    KD_DEVICE operator T() const {                                      \
      static_assert(kd::cuda::takes<T, Range, is_negative>(), problem); \
      if constexpr (kd::cuda::kIsWhole<T> && sizeof(T) < sizeof(int)) { \
        const bool fits = Range(T(value)) == value;                     \
        assert(fits && problem);                                        \
      }                                                                 \
      if constexpr (kd::cuda::takes<T, Range, is_negative>())           \
        return T(value);                                                \
      else                                                              \
        return T();                                                     \
    }                                                                   \
  };
