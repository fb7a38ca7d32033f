// Adds up the shares that groups of rows have in the gradient of a vector or a scalar. A wave takes a column.
#include "arch/arch.h"

namespace kd::gradient_sum {

KD_TYPE(Element, float);

struct Params {
  const float* shares;  // [column][group]
  Element* output;
  i64 stride;
  int columns, groups;
};

KD_KERNEL(gradient_sums) {
  await_previous_launch();
  allow_next_launch();
  const i64 column = i64(block_x()) * (kThreads / kWaveSize) + wave_id();
  if (column >= p.columns) return;
  float sum = 0;
  for (int group = lane_id(); group < p.groups; group += kWaveSize)
    sum += p.shares[column * p.groups + group];
  sum = wave_reduce(sum, [](float a, float b) { return a + b; });
  if (lane_id() == 0) p.output[column * p.stride] = from_float<Element>(sum);
}

}  // namespace kd::gradient_sum
