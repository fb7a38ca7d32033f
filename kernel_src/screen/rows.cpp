// A traced function of rows, with one pass over the row for each of its reductions. The generated
// "screen/function.h" defines `evaluate`, which gives the row's `distance` if the function has a result for
// each element, and else its one result. Constants: kPerElement, and kRank, of the row's tensor.
#include "screen/screen.h"

namespace kd::screen {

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
  KD_DEVICE float distance(const Params& p, Want want) const {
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

#include "screen/function.h"

KD_KERNEL(screen_row_function) {
  using namespace kd::screen;
  screen_rows(p, [&](kd::i64 number, bool) {
    Row row = {{}, int(p.shape[kRank - 1]), false};
    KD_UNROLL
    for (int axis = kRank - 2; axis >= 0; --axis) {
      row.index[axis] = number % p.shape[axis];
      number /= p.shape[axis];
    }
    const float result = evaluate(p, row);
    if constexpr (kPerElement) return result;
    // A sum that cancels is less certain than its size suggests, and must not crowd out a wrong row.
    row.nudged = true;
    const float usual = kd::abs(evaluate(p, row) - result) + kUsualError * kd::abs(result);
    return relative(excess(row.at(p.out, p.out_strides, 0), result), usual);
  });
}
