// What the screens share. A screen computes a call again in plain float32, and writes one distance for each
// row of the given output. It has no tile, no shared memory and no matrix instruction, and includes no op's
// headers, so that it cannot repeat a fast kernel's fault. It only nominates rows: the reference judges them.
#pragma once

#include "arch/arch.h"
#include "arch/elementary.h"

namespace kd::screen {

KD_CONSTANT(kTeam, 8);  // So many neighbouring lanes take a row.
// Of the output's type.
KD_CONSTANT(kRoundoff, 0x1p-11f);
KD_CONSTANT(kSmallestStep, 0x1p-24f);
KD_CONSTANT(kLargest, 65504.f);

// How each screen's `Params` begin.
struct Rows {
  float* distances;
  i64 rows;
};

template <class T>
KD_DEVICE float widened(T x) {
  if constexpr (kSame<T, f16> || kSame<T, bf16>) {
    return to_float(x);
  } else if constexpr (kSame<T, fp8>) {
    const int exponent = x.bits >> 3 & 15, steps = (x.bits & 7) + (exponent ? 8 : 0);
    const float size = (x.bits & 127) == 127 ? not_a_number() : (steps << max(exponent, 1)) * 0x1p-10f;
    return x.bits & 128 ? -size : size;
  } else {
    return float(x);
  }
}

KD_DEVICE int member() { return thread_id() % kTeam; }
KD_DEVICE float team_sum(float x) {
  return wave_reduce<kTeam>(x, [](float a, float b) { return a + b; });
}
KD_DEVICE float team_max(float x) {
  return wave_reduce<kTeam>(x, [](float a, float b) { return max(a, b); });
}

// Of a packed token. That of a spare one is `sequences`.
KD_DEVICE int sequence_of(const int* offsets, i64 stride, int sequences, int token) {
  int b = 0;
  for (int after = sequences + 1; after - b > 1;) {
    const int middle = b + (after - b) / 2;
    if (offsets[middle * stride] <= token) {
      b = middle;
    } else {
      after = middle;
    }
  }
  return b;
}

// How far `got` is from `want` beyond one rounding. Never NaN.
template <class T>
KD_DEVICE float excess(T given, float want) {
  const float got = widened(given);
  if (got == want || (got != got && want != want)) return 0.f;
  if (abs(got) == infinity() && want / kLargest * (got > 0.f ? 1.f : -1.f) >= 1.f) return 0.f;
  const float beyond = abs(got - want) - kRoundoff * abs(want) - kSmallestStep;
  return beyond != beyond ? infinity() : max(beyond, 0.f);
}

// An excess in units of the error that is usual there, so that rows of any size can be ranked together.
KD_DEVICE float relative(float excess, float usual) {
  return excess == infinity() ? excess : max(excess / max(usual, kSmallestStep), 0.f);
}

// Calls `distance(row, stores)` in every lane, and stores the largest of its team. Spare teams repeat the
// last row, since all lanes of a wave must take part in an exchange.
template <class Distance>
KD_DEVICE void screen_rows(const Rows& p, Distance distance) {
  constexpr int kTeams = kThreads / kTeam;
  await_previous_launch();
  for (i64 first = i64(block_x()) * kTeams; first < p.rows; first += i64(grid_x()) * kTeams) {
    const i64 row = first + thread_id() / kTeam;
    const bool stores = row < p.rows && member() == 0;
    const float largest = team_max(distance(min(row, p.rows - 1), stores));
    if (stores) p.distances[row] = largest;
  }
}

}  // namespace kd::screen
