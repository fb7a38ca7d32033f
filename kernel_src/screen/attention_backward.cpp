// Attention's gradients, one query and one key at a time. A row is one of dQ, or with kOfKeys of dK and dV.
#include "screen/attention.h"

namespace kd::screen {

KD_CONSTANT(kOfKeys, false);
KD_TYPE(DoutType, f16);
KD_TYPE(DlseType, float);
KD_TYPE(GradientType, f16);
KD_TYPE(DvType, f16);

struct Params : Attention {
  const DoutType* dout;
  i64 dout_strides[4];
  const DlseType* dlse;
  i64 dlse_strides[4];
  const GradientType* gradient;  // dQ or dK.
  i64 gradient_strides[4];
  const DvType* dv;
  i64 dv_strides[4];
  float* dv_distances;  // Null unless its rows lie as those of dK.
};

template <int kLength>
struct Sums {
  float values[kOwn<kLength>] = {}, squares[kOwn<kLength>] = {};

  // `size` is what the weight's error is relative to.
  KD_DEVICE void add(float weight, float size, const float (&row)[kOwn<kLength>]) {
    KD_UNROLL
    for (int n = 0; n < kOwn<kLength>; ++n)
      values[n] += weight * row[n], squares[n] += size * row[n] * (size * row[n]);
  }

  template <class T>
  KD_DEVICE float distance(const T* row, i64 stride) const {
    float largest = 0.f;
    KD_UNROLL
    for (int n = 0; n < kOwn<kLength>; ++n) {
      const float usual = kRoundoff * (sqrt(squares[n]) + abs(values[n]));
      if (column_of(n) < kLength)
        largest = max(largest, relative(excess(row[column_of(n) * stride], values[n]), usual));
    }
    return largest;
  }
};

template <int kCount>
KD_DEVICE float dot(const float (&a)[kCount], const float (&b)[kCount]) {
  float sum = 0.f;
  KD_UNROLL
  for (int n = 0; n < kCount; ++n) sum = fma(a[n], b[n], sum);
  return team_sum(sum);
}

// The pair of key j and the query at that place in Q, if it is `real`. All lanes call it.
KD_DEVICE void add_pair(const Params& p, int batch, int head, int token, int j, bool real, Sums<kHeadQ>& sums,
                        Sums<kHeadV>& dv) {
  const auto place = [&](const i64* strides) {
    return batch * strides[0] + head * strides[1] + token * strides[2];
  };
  const Query query = real ? find_query(p, batch, head, token) : Query{};
  const bool seen = query.begin <= j && j < query.end;
  if (!wave_any(seen)) return;
  float q[kOwnQ] = {}, key[kOwnQ] = {}, value[kOwnV] = {}, out[kOwnV] = {}, dout[kOwnV] = {};
  if (seen) {
    read<kHeadQ>(q, p.q + place(p.q_strides), p.q_strides[3]);
    read<kHeadQ>(key, key_row(p, query, p.k, p.k_strides, j), p.k_strides[3]);
    read<kHeadV>(value, key_row(p, query, p.v, p.v_strides, j), p.v_strides[3]);
    read<kHeadV>(out, p.out + place(p.out_strides), p.out_strides[3]);
    read<kHeadV>(dout, p.dout + place(p.dout_strides), p.dout_strides[3]);
  }
  const float product = dot(q, key), dp = dot(dout, value), delta = dot(dout, out);
  float slope = p.scale;
  const float score = seen ? modified(p, query, j, product * p.scale, slope) : -infinity();
  if (score == -infinity()) return;
  const float lse = p.lse[place(p.lse_strides)], dlse = p.dlse ? p.dlse[place(p.dlse_strides)] : 0.f;
  const float weight = fast_exp(min(score - lse, 0.f)) / (lse > -0x1p27f ? 1 : query.end - query.begin);
  const float kept = kDropout && is_dropped(p, query, j) ? 0.f : weight * p.dropout_factor;
  const float ds = slope * (kept * dp - weight * (delta - dlse));
  sums.add(ds, abs(ds) + abs(slope * weight * delta) * (0x1p-16f / kRoundoff), kOfKeys ? q : key);
  if (kOfKeys) dv.add(kept, kept, dout);
}

KD_DEVICE float gradient_distance(const Params& p, i64 row, bool stores) {
  const int heads = kOfKeys ? p.heads / p.group : p.heads, tokens = kOfKeys ? p.keys : p.tokens;
  const int batch = int(row / p.row_steps[0] % p.batch), head = int(row / p.row_steps[1] % heads);
  const int token = int(row / p.row_steps[2] % tokens);
  const auto place = [&](const i64* strides) {
    return batch * strides[0] + head * strides[1] + token * strides[2];
  };
  Sums<kHeadQ> sums;
  Sums<kHeadV> dv;
  if constexpr (kOfKeys) {
    int j = token, first = 0, end = p.tokens;
    if (p.cu_seqlens_k) {
      const int b = sequence_of(p.cu_seqlens_k, p.cu_seqlens_k_stride, p.sequences, token);
      j -= p.cu_seqlens_k[b * p.cu_seqlens_k_stride];
      first = p.cu_seqlens_q[b * p.cu_seqlens_q_stride];
      end = p.cu_seqlens_q[min(b + 1, p.sequences) * p.cu_seqlens_q_stride];
    }
    for (int i = first; wave_any(i < end); ++i) {
      for (int h = head * p.group; h < (head + 1) * p.group; ++h)
        add_pair(p, batch, h, i, j, i < end, sums, dv);
    }
    const float distance = team_max(dv.distance(p.dv + place(p.dv_strides), p.dv_strides[3]));
    if (stores && p.dv_distances) p.dv_distances[row] = distance;
  } else {
    const Query query = find_query(p, batch, head, token);
    for (int j = query.begin; wave_any(j < query.end); ++j)
      add_pair(p, batch, head, token, j, true, sums, dv);
  }
  return sums.distance(p.gradient + place(p.gradient_strides), p.gradient_strides[3]);
}

KD_KERNEL(screen_attention_backward) {
  screen_rows(p, [&](i64 row, bool stores) { return gradient_distance(p, row, stores); });
}

}  // namespace kd::screen
