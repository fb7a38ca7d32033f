// A floating-point x as the matrix unit's B operand, with no rounding.
#pragma once

#include "arch/hints.h"
#include "arch/matrix_thin.h"
#include "gemv/formats.h"

namespace kd::gemv {

// A value that the matrix unit cannot take as it is becomes a sum of kTerms bf16 values.
#if KD_HAS_MATRIX_FLUSHES_SUBNORMALS
constexpr int kTerms = kSame<Element, bf16> ? 1 : kSame<Element, f16> ? 2 : 3;
#else
constexpr int kTerms = kSame<Element, float> ? 3 : 1;
#endif
using Operand = Nth<(kTerms > 1), Element, bf16>::Type;
using Thin = ThinMatrix<Operand>;

// A group takes kSteps products. The eight columns serve kSpan groups of each of the kVectors vectors.
constexpr int kSteps = Format::kGroup / 16, kSpan = kBatch / kVectors;
constexpr int kBatches = kUnit / Format::kGroup / kBatch;

// A quarter of a group of x, as it lies in memory.
using InputWords = Vec<u32, kSteps * sizeof(Element)>;

// Step `step` of it, in the order in which `to_pair` gives the weights: 0, 2, 1, 3.
KD_DEVICE void split_terms(const InputWords& words, int step, Thin::Quarter (&terms)[kTerms]) {
  if constexpr (kTerms == 1) {
    const u32 a = words[2 * step], b = words[2 * step + 1];
    terms[0] = {{join_halves<0>(a, b), join_halves<1>(a, b)}};
  } else {
    u32 rest[4];
    KD_UNROLL
    for (int i = 0; i < 4; ++i) {
      rest[i] = kSame<Element, float> ? words[4 * step + i]
                                      : bit_cast<u32>(half_of(words[2 * step + i / 2], i % 2));
    }
    KD_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      terms[term] = {{join_halves<1>(rest[0], rest[2]), join_halves<1>(rest[1], rest[3])}};
      KD_UNROLL
      for (u32& bits : rest)
        bits = bit_cast<u32>(bit_cast<float>(bits) - bit_cast<float>(bits & 0xffff0000u));
    }
  }
}

// A lane's share of x over one unit.
class Inputs {
 public:
  // `x` is the vector of this lane's column, and `length` a multiple of 8.
  KD_DEVICE void start(const Element* x, int length, int unit) {
    x_ = x;
    length_ = length;
    first_ = per_lane(unit * kUnit + Thin::b_column() / kVectors * kVectors * Format::kGroup);
    if constexpr (kEarly) {
      KD_UNROLL
      for (int i = 0; i < kBatches * kVectors * Thin::kQuarters; ++i) early_[i] = read(i);
    }
  }

  KD_DEVICE InputWords get(int batch, int pass, int quarter) const {
    const int i = (batch * kVectors + pass) * Thin::kQuarters + quarter;
    return kEarly ? early_[kEarly ? i : 0] : read(i);
  }

 private:
  static constexpr int kReads = kBatches * kVectors * Thin::kQuarters;
  // Where registers allow, x is under way together with the weights.
  static constexpr bool kEarly = kReads * sizeof(InputWords) <= 32;

  KD_DEVICE InputWords read(int i) const {
    constexpr int kValues = Format::kGroup / 4;
    const int pass = i / Thin::kQuarters % kVectors, batch = i / Thin::kQuarters / kVectors;
    const int k =
        first_ + (batch * kBatch + pass) * Format::kGroup + Thin::quarter(i % Thin::kQuarters) * kValues;
    // Past the end a block format's factors are zero, so any of x will do.
    InputWords words = load<InputWords>(x_ + min(k, length_ - kValues));
    if constexpr (kSame<Format, Int8>) {
      const u32 keep = per_lane(k < length_ ? -1 : 0);  // A choice would become a branch around the load.
      KD_UNROLL
      for (u32& word : words.values) word &= keep;
    }
    return words;
  }

  const Element* x_;
  int length_, first_;
  InputWords early_[kEarly ? kReads : 1];
};

}  // namespace kd::gemv
