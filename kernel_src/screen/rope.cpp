// RoPE of one tensor, a head of one token at a time. Tensors have the config's own layout.
#include "screen/screen.h"

namespace kd::screen {

KD_CONSTANT(kTokenAxis, 1);
KD_CONSTANT(kInverse, false);
KD_CONSTANT(kInterleaved, false);
KD_TYPE(XType, f16);
KD_TYPE(OutType, f16);
KD_TYPE(PositionsType, int);
KD_TYPE(CosType, float);
KD_TYPE(SinType, float);
KD_TYPE(InvFreqType, float);

// What the call lacks is null.
struct Params : Rows {
  const XType* x;
  i64 x_strides[4];
  const OutType* out;
  i64 out_strides[4];
  const PositionsType* positions;
  i64 positions_strides[2];
  const CosType* cos;
  i64 cos_strides[2];
  const SinType* sin;
  i64 sin_strides[2];
  const InvFreqType* inv_freq;
  i64 inv_freq_stride;
  f64 log2_ratio;  // From one pair's frequency to the next.
  i64 shape[4];
  int pairs;
};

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
    Turn turn = turn_of(p, position, pair);
    if (kInverse) turn.sin = -turn.sin;
    hold(first, x * turn.cos - y * turn.sin, (abs(x) + abs(y)) * turn.doubt);
    hold(second, y * turn.cos + x * turn.sin, (abs(x) + abs(y)) * turn.doubt);
  }
  for (int column = 2 * p.pairs + member(); column < p.shape[3]; column += kTeam)
    hold(column, input(column), 0.f);
  return distance;
}

KD_KERNEL(screen_rope) {
  screen_rows(p, [&](i64 row, bool) { return rope_distance(p, row); });
}

}  // namespace kd::screen
