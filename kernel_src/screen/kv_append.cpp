// One output of an append, a head of one token at a time. Tensors are [batch or page, token, head, column].
//
// A cache takes two launches. The first holds every row against its old values. The second visits the new
// tokens, and replaces the distances of the rows that they go to.
#include "screen/rotary.h"

namespace kd::screen {

KD_TYPE(XType, f16);
KD_TYPE(OutType, f16);
KD_CONSTANT(kClamps, false);  // The output is fp8.

// What the call lacks is null.
struct Params : Rotary {
  const XType* x;
  i64 x_strides[4];
  const OutType* out;
  i64 out_strides[4];
  const float* scales;
  i64 scales_stride;
  const int *cu_seqlens_q, *seqlens_k;
  i64 cu_seqlens_q_stride, seqlens_k_stride;
  const int* block_table;
  i64 block_table_strides[2], distance_strides[3];
  int tokens, heads, sequences, page_size;
  int is_new, to_cache;  // `x` holds new tokens; `out` is a cache.
  float scale;
};

// Gives the distance, and in `at` the row's place in the output.
KD_DEVICE float append_distance(const Params& p, i64 (&at)[3]) {
  const auto start = [&](const i64* strides) {
    return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  };
  const XType* x = p.x + start(p.x_strides);
  i64 sequence = at[0], index = at[1], count = p.tokens, position = 0;
  if (p.is_new && p.cu_seqlens_q) {
    sequence = sequence_of(p.cu_seqlens_q, p.cu_seqlens_q_stride, p.sequences, int(at[1]));
    index -= p.cu_seqlens_q[sequence * p.cu_seqlens_q_stride];
    count = p.cu_seqlens_q[min<i64>(sequence + 1, p.sequences) * p.cu_seqlens_q_stride] - (at[1] - index);
  }
  const bool spare = p.is_new && sequence == p.sequences;
  if (spare && p.to_cache) return at[0] = -1, 0.f;
  if (p.is_new && !spare) {
    const i64 key = p.seqlens_k ? p.seqlens_k[sequence * p.seqlens_k_stride] - count + index
                                : position_of(p, at[0], at[1], index);
    position = position_of(p, at[0], at[1], key);
    if (p.to_cache) {
      const i64 entry = sequence * p.block_table_strides[0] + key / p.page_size * p.block_table_strides[1];
      at[0] = p.block_table ? p.block_table[entry] : sequence, at[1] = key % p.page_size;
    }
  }
  const OutType* out = p.out + start(p.out_strides);
  const float scale = p.scales ? p.scales[at[2] * p.scales_stride] : p.scale;
  float distance = 0.f;
  const auto input = [&](int column) { return spare ? 0.f : widened(x[column * p.x_strides[3]]); };
  turn_row(p, position, input, [&](int column, float want, float usual) {
    const OutType got = out[column * p.out_strides[3]];
    want /= scale;
    if (kClamps && abs(want) > kLargest) want = want < 0.f ? -kLargest : kLargest;
    const bool kept = widened(got) == want || (widened(got) != widened(got) && want != want);
    distance = max(distance, p.is_new ? relative(excess(got, want), usual / scale) : kept ? 0.f : infinity());
  });
  return distance;
}

// As `screen_rows`, but a distance may belong to another row than the one that was read.
KD_KERNEL(screen_kv_append) {
  constexpr int kTeams = kThreads / kTeam;
  await_previous_launch();
  for (i64 first = i64(block_x()) * kTeams; first < p.rows; first += i64(grid_x()) * kTeams) {
    const i64 own = first + thread_id() / kTeam, row = min(own, p.rows - 1);
    i64 at[] = {row / p.heads / p.tokens, row / p.heads % p.tokens, row % p.heads};
    const float distance = team_max(append_distance(p, at));
    const i64* strides = p.distance_strides;
    if (own == row && member() == 0 && at[0] >= 0)
      p.distances[at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]] = distance;
  }
}

}  // namespace kd::screen
