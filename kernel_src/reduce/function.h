// An example for editors. The file that takes its place is generated from the traced Python function.
#pragma once

#include "reduce/packet.h"

namespace rows {

struct Params : Problem {
  const Element* input0;
  Element* output0;
};

KD_DEVICE const Element* input(const Params& p, int operand) { return p.input0; }
KD_DEVICE Element* output(const Params& p, int number) { return p.output0; }
KD_DEVICE int stage_reductions(int stage) { return 1; }
template <int N>
KD_DEVICE void read_mixed(const Params& p, int input, int at, i64 stride, float (&to)[N]);

template <class Row>
KD_DEVICE void row_function(const Params& p, Row& row) {}

}  // namespace rows
