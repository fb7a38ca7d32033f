// What the generated function.h computes a row with.
#pragma once

#include "screen/screen.h"

namespace kd::screen {

KD_CONSTANT(kRank, 2);           // Of the row's tensor.
KD_CONSTANT(kPerElement, true);  // Whether the result varies along the row.
KD_TYPE(OutType, f16);

// function.h adds the function's inputs.
struct Output : Rows {
  const OutType* out;
  i64 out_strides[kRank], shape[kRank];
};

constexpr float kUsualError = 0x1p-20f;

struct Row {
  i64 index[kRank];  // The last is not used.
  int length;
  bool nudged;  // Each term of a reduction is raised by the usual error.

  template <class T>
  KD_DEVICE const T& at(const T* tensor, const i64* strides, int j) const {
    i64 offset = j * strides[kRank - 1];
    KD_UNROLL
    for (int axis = 0; axis + 1 < kRank; ++axis) offset += index[axis] * strides[axis];
    return tensor[offset];
  }

  // `empty` is the result of a row with no element, and takes no part in any other.
  template <class Term, class Combine>
  KD_DEVICE float fold(Term exact, Combine combine, float empty) const {
    const auto term = [&](int j) {
      const float x = exact(j);
      return nudged && abs(x) < infinity() ? x + kUsualError * abs(x) : x;
    };
    float total = member() < length ? term(member()) : empty;
    for (i64 j = member() + kTeam; j < length; j += kTeam) total = combine(total, term(int(j)));
    for (int step = 1; step < kTeam; step *= 2) {
      const float other = shuffle(total, lane_id() ^ step);
      if ((member() | step) < length) total = combine(total, other);
    }
    return shuffle(total, lane_id() - member());
  }

  template <class Want>
  KD_DEVICE float distance(const Output& p, Want want) const {
    float furthest = 0.f, largest = 0.f;
    for (i64 j = member(); j < length; j += kTeam) {
      const float value = want(int(j));
      furthest = max(furthest, excess(at(p.out, p.out_strides, int(j)), value));
      if (abs(value) < infinity()) largest = max(largest, abs(value));
    }
    return relative(furthest, kUsualError * team_max(largest));
  }
};

}  // namespace kd::screen
