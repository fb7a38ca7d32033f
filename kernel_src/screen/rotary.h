// What the screens of RoPE and of appending to a cache share.
#pragma once

#include "screen/screen.h"

namespace kd::screen {

KD_CONSTANT(kInverse, false);
KD_CONSTANT(kInterleaved, false);
KD_TYPE(PositionsType, int);
KD_TYPE(CosType, float);
KD_TYPE(SinType, float);
KD_TYPE(InvFreqType, float);

// What the call lacks is null.
struct Rotary : Rows {
  int pairs, columns;
  const PositionsType* positions;
  i64 positions_strides[2];
  const CosType* cos;
  i64 cos_strides[2];
  const SinType* sin;
  i64 sin_strides[2];
  const InvFreqType* inv_freq;
  i64 inv_freq_stride;
  f64 log2_ratio;  // From one pair's frequency to the next.
};

struct Turn {
  float cos, sin;
  float doubt;  // How far off a correct kernel's may be, roughly.
};

KD_DEVICE Turn turn_of(const Rotary& p, i64 position, int pair) {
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

KD_DEVICE i64 position_of(const Rotary& p, i64 batch, i64 token, i64 otherwise) {
  return p.positions ? i64(p.positions[batch * p.positions_strides[0] + token * p.positions_strides[1]])
                     : otherwise;
}

// Calls hold(column, the turned value, its usual error) for this lane's share of the row input(column).
template <class Input, class Hold>
KD_DEVICE void turn_row(const Rotary& p, i64 position, Input input, Hold hold) {
  for (int pair = member(); pair < p.pairs; pair += kTeam) {
    const int first = kInterleaved ? 2 * pair : pair, second = first + (kInterleaved ? 1 : p.pairs);
    const float x = input(first), y = input(second);
    Turn turn = turn_of(p, position, pair);
    if (kInverse) turn.sin = -turn.sin;
    hold(first, x * turn.cos - y * turn.sin, (abs(x) + abs(y)) * turn.doubt);
    hold(second, y * turn.cos + x * turn.sin, (abs(x) + abs(y)) * turn.doubt);
  }
  for (int column = 2 * p.pairs + member(); column < p.columns; column += kTeam)
    hold(column, input(column), 0.f);
}

}  // namespace kd::screen
