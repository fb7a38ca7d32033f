// RoPE of one tensor, a head of one token at a time. Tensors have the config's own layout.
// Constants: kTokenAxis, kInterleaved.
#include "screen/screen.h"

namespace kd::screen {

struct Turn {
  float cos, sin;
  float doubt;  // How far off a correct kernel's may be, roughly.
};

KD_DEVICE Turn turn_of(const Params& p, i64 position, int pair) {
  if (p.cos) {
    return {widened(p.cos[position * p.cos_strides[0] + pair * p.cos_strides[1]]),
            widened(p.sin[position * p.sin_strides[0] + pair * p.sin_strides[1]]), 0x1p-22f};
  }
  constexpr f64 kCircle = 6.283185307179586;
  const f64 rate = p.inv_freq ? p.inv_freq[pair * p.inv_freq_stride] : wide_exp2(p.log2_ratio * pair);
  const f64 circles = f64(position) * rate / kCircle, x = (circles - rint(circles)) * kCircle;
  f64 cos = 1, sin = 1;
  KD_UNROLL
  for (int n = 20; n > 0; n -= 2) {  // Taylor's series, from its far end.
    cos = 1 - cos * x * x * (1. / (n * (n - 1)));
    sin = 1 - sin * x * x * (1. / (n * (n + 1)));
  }
  return {float(cos), float(sin * x), 0x1p-21f + 0x1p-37f * float(abs(circles))};
}

KD_DEVICE float rope_distance(const Params& p, i64 row) {
  const i64 index[] = {row / p.shape[2] / p.shape[1], row / p.shape[2] % p.shape[1], row % p.shape[2]};
  const auto start = [&](const i64* strides) {
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
  };
  const auto input = [&](int column) { return widened(p.x[start(p.x_strides) + column * p.x_strides[3]]); };
  const i64 token = index[kTokenAxis];
  const i64 position =
      p.positions ? i64(p.positions[index[0] * p.positions_strides[0] + token * p.positions_strides[1]])
                  : token;
  float distance = 0.f;
  const auto hold = [&](int column, float want, float usual) {
    const auto got = p.out[start(p.out_strides) + column * p.out_strides[3]];
    distance = max(distance, relative(excess(got, want), usual));
  };
  for (int pair = member(); pair < p.pairs; pair += kTeam) {
    const int first = kInterleaved ? 2 * pair : pair, second = first + (kInterleaved ? 1 : p.pairs);
    const float x = input(first), y = input(second);
    const Turn turn = turn_of(p, position, pair);
    hold(first, x * turn.cos - y * turn.sin, (abs(x) + abs(y)) * turn.doubt);
    hold(second, y * turn.cos + x * turn.sin, (abs(x) + abs(y)) * turn.doubt);
  }
  for (int column = 2 * p.pairs + member(); column < p.shape[3]; column += kTeam)
    hold(column, input(column), 0.f);
  return distance;
}

}  // namespace kd::screen

KD_KERNEL(screen_rope) {
  using namespace kd::screen;
  screen_rows(p, [&](kd::i64 row, bool) { return rope_distance(p, row); });
}
