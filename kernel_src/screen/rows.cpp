// A traced function of rows, with one pass over the row for each of its reductions.
#include "screen/function.h"

namespace kd::screen {

KD_KERNEL(screen_row_function) {
  screen_rows(p, [&](i64 number, bool) {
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
    const float usual = abs(evaluate(p, row) - result) + kUsualError * abs(result);
    return relative(excess(row.at(p.out, p.out_strides, 0), result), usual);
  });
}

}  // namespace kd::screen
