// out = silu(gate) * up, over dense tensors.
// Constants: Element.
#include "arch/arch.h"

KD_KERNEL(swiglu) {
  using namespace kd;
  for (i64 i = i64(block_x()) * kThreads + thread_id(); i < p.count; i += i64(grid_x()) * kThreads) {
    const float gate = to_float(p.gate[i]);
    const float sigmoid = fast_rcp(1.f + fast_exp2(-kLog2e * gate));
    p.out[i] = from_float<Element>(gate * sigmoid * to_float(p.up[i]));
  }
}
