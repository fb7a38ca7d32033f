// The denominator of a row's softmax, or of one part of it.
#pragma once

#include "arch/arch.h"

namespace kd::fmha {

// The sum of exp(logit - top). The two stay apart, because an LSE would lose the sum beside a huge top.
struct alignas(8) Total {
  float top, sum;

  // A row that saw no key gives 0 and -inf.
  KD_DEVICE float reciprocal() const { return sum == 0.f ? 0.f : fast_rcp(sum); }
  KD_DEVICE float lse() const { return fma(fast_log2(sum), kLn2, top); }
};

KD_DEVICE bool is_finite(float x) { return abs(x) < infinity(); }

KD_DEVICE float weight_of(float logit, float top) {
  return fast_exp2((logit - (top == -infinity() ? 0.f : top)) * kLog2e);
}

// A weight that underflows is still above zero, so it leaves an infinity as it is.
KD_DEVICE float weighted(float value, float weight) { return is_finite(value) ? value * weight : value; }

}  // namespace kd::fmha
