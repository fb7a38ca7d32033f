// RoPE of one tensor, a head of one token at a time. Tensors have the config's own layout.
#include "screen/rotary.h"

namespace kd::screen {

KD_CONSTANT(kTokenAxis, 1);
KD_TYPE(XType, f16);
KD_TYPE(OutType, f16);

struct Params : Rotary {
  const XType* x;
  i64 x_strides[4];
  const OutType* out;
  i64 out_strides[4];
  i64 shape[4];
};

KD_DEVICE float rope_distance(const Params& p, i64 row) {
  const i64 index[] = {row / p.shape[2] / p.shape[1], row / p.shape[2] % p.shape[1], row % p.shape[2]};
  const auto start = [&](const i64* strides) {
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
  };
  const auto input = [&](int column) { return widened(p.x[start(p.x_strides) + column * p.x_strides[3]]); };
  const i64 token = index[kTokenAxis];
  float distance = 0.f;
  const auto hold = [&](int column, float want, float usual) {
    const auto got = p.out[start(p.out_strides) + column * p.out_strides[3]];
    distance = max(distance, relative(excess(got, want), usual));
  };
  turn_row(p, position_of(p, index[0], token, token), input, hold);
  return distance;
}

KD_KERNEL(screen_rope) {
  screen_rows(p, [&](i64 row, bool) { return rope_distance(p, row); });
}

}  // namespace kd::screen
