// The one rule for a type that has no matrix instruction: each value is the exact sum of kTerms bf16 values,
// and the instruction multiplies those. Sums are floats, as ever.
//
// Only float drops any products of terms: the three smallest of nine, together below 2^-21 of the whole and
// typically near 2^-24. An infinity gives NaN, and terms below 2^-126 may count as zero.
// `Architecture.describe_products` tells `explain` the same.
#pragma once

#include "arch/quantized.h"
#if KD_NVIDIA
#include "arch/matrix_mma.h"
#elif KD_CDNA
#include "arch/matrix_mfma.h"
#else
#include "arch/matrix_wmma.h"
#endif

namespace kd {

template <class T>
inline constexpr bool kHasMatrixInstruction = kSame<T, f16> || kSame<T, bf16>;

// A term holds eight bits. 0 for a type that float does not hold.
template <class T>
inline constexpr int kTerms = kSame<T, float>                                   ? 3
                              : kSame<T, f16> || kSame<T, i16> || kSame<T, u16> ? 2
                              : kSame<T, bf16> || kSame<T, i8> || kSame<T, u8>  ? 1
                                                                                : 0;

// The largest term of a value, which is taken out of `rest`.
KD_DEVICE float take_term(float& rest) {
  const float term = bit_cast<float>(bit_cast<u32>(rest) & 0xffff0000u);
  rest -= term;
  return term;
}

// Those of two values, as a pair of bf16.
KD_DEVICE u32 take_terms(float& low, float& high) {
  const u32 pair = join_halves<1>(bit_cast<u32>(low), bit_cast<u32>(high));
  take_term(low), take_term(high);
  return pair;
}

template <class T, int kSize>
struct MatrixOfTerms : MatrixInstruction<bf16, kSize> {
  static_assert(kTerms<T> > 0, "a matrix holds f16, bf16, float, or integers of 8 or 16 bits");
  using Term = MatrixInstruction<bf16, kSize>;
  using C = typename Term::C;
  struct A {
    typename Term::A terms[kTerms<T>];
  };
  using B = A;
  static constexpr int kPadding = sizeof(T) == 1 ? 16 : Term::kPadding;

  static KD_DEVICE void set_terms(A& operand, int i, const Vec<T, 2>& pair) {
    float low = read_scalar<float>(pair.values), high = read_scalar<float>(pair.values + 1);
    KD_UNROLL
    for (auto& term : operand.terms) term[i] = take_terms(low, high);
  }

  // The instruction truncates its sums. So they start from zero, small terms first, and join `c` rounded.
  static KD_DEVICE void multiply(C& c, const A& a, const B& b) {
    C sums = {};
    KD_UNROLL
    for (int order = 2; order >= 0; --order) {
      KD_UNROLL
      for (int i = 0; i < kTerms<T>; ++i) {
        if (i <= order && order - i < kTerms<T>) Term::multiply(sums, a.terms[i], b.terms[order - i]);
      }
    }
    KD_UNROLL
    for (int e = 0; e < Term::kValues; ++e) c[e] += sums[e];
  }

  template <bool = true>
  static KD_DEVICE A as_operand(C rest, int step) {
    static_assert(kSame<T, float>, "sums become an operand of f16, bf16 or float, never of integers");
    A operand;
    KD_UNROLL
    for (auto& term : operand.terms) {
      C values;
      KD_UNROLL
      for (int e = 0; e < Term::kValues; ++e) values[e] = take_term(rest[e]);
      term = Term::template as_operand<false>(values, step);
    }
    return operand;
  }
};

}  // namespace kd
