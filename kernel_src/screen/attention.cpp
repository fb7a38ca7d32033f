// Attention, one query and one key at a time.
#include "screen/attention.h"

namespace kd::screen {

struct Params : Attention {
  float* lse_distances;
};

KD_DEVICE float attention_distance(const Params& p, i64 row, bool stores) {
  const int batch = int(row / p.row_steps[0] % p.batch), head = int(row / p.row_steps[1] % p.heads);
  const int token = int(row / p.row_steps[2] % p.tokens);
  const auto place = [&](const i64* strides) {
    return batch * strides[0] + head * strides[1] + token * strides[2];
  };
  const Query query = find_query(p, batch, head, token);
  float q[kOwnQ] = {}, sums[kOwnV] = {}, squares[kOwnV] = {};
  read<kHeadQ>(q, p.q + place(p.q_strides), p.q_strides[3]);

  const bool spare = p.cu_seqlens_q && token >= p.cu_seqlens_q[p.sequences * p.cu_seqlens_q_stride];
  float top = p.sinks && !spare ? widened(p.sinks[head * p.sinks_stride]) : -infinity();
  const float k_scale = p.k_scales ? p.k_scales[head / p.group * p.k_scales_stride] : p.k_scale;
  const float v_scale = p.v_scales ? p.v_scales[head / p.group * p.v_scales_stride] : p.v_scale;
  float total = top != -infinity();
  for (int j = query.begin; wave_any(j < query.end); ++j) {
    float product = 0.f, slope = 1.f;
    if (j < query.end) {
      float key[kOwnQ] = {};
      read<kHeadQ>(key, key_row(p, query, p.k, p.k_strides, j), p.k_strides[3]);
      KD_UNROLL
      for (int n = 0; n < kOwnQ; ++n) product = fma(q[n], key[n], product);
    }
    product = team_sum(product);
    const float score =
        j < query.end ? modified(p, query, j, product * k_scale * p.scale, slope) : -infinity();
    if (score == -infinity()) continue;
    if (score > top) {
      const float factor = fast_exp(top - score);
      top = score;
      total *= factor;
      KD_UNROLL
      for (int n = 0; n < kOwnV; ++n) sums[n] *= factor, squares[n] *= factor * factor;
    }
    const float weight = fast_exp(score - top);
    float value[kOwnV] = {};
    read<kHeadV>(value, key_row(p, query, p.v, p.v_strides, j), p.v_strides[3]);
    total += weight;
    if (kDropout && is_dropped(p, query, j)) continue;
    KD_UNROLL
    for (int n = 0; n < kOwnV; ++n) {
      const float term = weight * value[n] * v_scale;
      sums[n] += term;
      squares[n] = fma(term, term, squares[n]);
    }
  }

  // Large scores have few digits left in float32, in any kernel.
  const float coarseness = total == 0.f ? 0.f : 0x1p-20f * abs(top);
  if (p.lse && stores) {
    const float lse = total == 0.f ? -infinity() : top + approx_log(total),
                got = widened(p.lse[place(p.lse_strides)]);
    const float off = got == lse || (got != got && lse != lse) ? 0.f : abs(got - lse);
    const i64 index = (i64(batch) * p.heads + head) * p.tokens + token;
    p.lse_distances[index] = relative(off != off ? infinity() : max(off - coarseness - 0x1p-16f, 0.f), 1.f);
  }
  const float reciprocal = total == 0.f ? 0.f : p.dropout_factor / total;
  float distance = 0.f;
  KD_UNROLL
  for (int n = 0; n < kOwnV; ++n) {
    const int column = column_of(n);
    if (column >= kHeadV) continue;
    const float want = sums[n] * reciprocal;
    const float usual = (kRoundoff + coarseness) * (sqrt(squares[n]) * reciprocal + abs(want));
    distance =
        max(distance, relative(excess(p.out[place(p.out_strides) + column * p.out_strides[3]], want), usual));
  }
  return distance;
}

KD_KERNEL(screen_attention) {
  screen_rows(p, [&](i64 row, bool stores) { return attention_distance(p, row, stores); });
}

}  // namespace kd::screen
