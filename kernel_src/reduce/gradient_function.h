// An example for editors. The file that takes its place is generated from the traced function's derivative.
#pragma once

#include "reduce/gradient_params.h"

namespace kd::gradient {

struct Params : Problem {};
constexpr int kResults = 1;

// One element's term of each gradient.
KD_DEVICE void compute(const Params& p, i64 row, int column, float* results) { results[0] = 0; }
// Stores those of tensors.
KD_DEVICE void write_elements(const Params& p, i64 row, int column, float* results) {}
// Stores those of vectors and scalars, as sums over a group of rows.
KD_DEVICE void write_shares(const Params& p, i64 group, int column, float* results) {}

}  // namespace kd::gradient
