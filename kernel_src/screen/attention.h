// What the screens of attention share. Tensors are [batch, head, token, column]; packed, the batch is 0, and
// paged, it is the page. Rows are numbered as they lie in the output, whose steps are `row_steps`.
#pragma once

#include "screen/mods.h"
#include "screen/screen.h"

namespace kd::screen {

KD_CONSTANT(kHeadQ, 128);
KD_CONSTANT(kHeadV, 128);
KD_CONSTANT(kRun, 8);   // The columns of one load from Q, K or V. 1 serves any strides.
KD_CONSTANT(kBias, 0);  // 1 is added, and 2 is boolean.
KD_CONSTANT(kSoftcap, false);
KD_CONSTANT(kDropout, false);
KD_TYPE(QType, f16);
KD_TYPE(KType, f16);
KD_TYPE(VType, f16);
KD_TYPE(OutType, f16);
KD_TYPE(LseType, float);
KD_TYPE(BiasType, float);
KD_TYPE(SlopesType, float);
KD_TYPE(SinksType, float);

// What the call lacks is null.
struct Attention : WithModTensors<Rows> {
  const QType* q;
  i64 q_strides[4];
  const KType* k;
  i64 k_strides[4];
  const VType* v;
  i64 v_strides[4];
  const OutType* out;
  i64 out_strides[4];
  const LseType* lse;
  i64 lse_strides[4];
  const BiasType* bias;
  i64 bias_strides[4];
  const SlopesType* slopes;
  i64 slopes_strides[2];
  const SinksType* sinks;
  i64 sinks_stride;
  const int *cu_seqlens_q, *cu_seqlens_k, *seqlens_k;
  i64 cu_seqlens_q_stride, cu_seqlens_k_stride, seqlens_k_stride;
  const int* block_table;
  i64 block_table_strides[2];
  int batch, heads, tokens, group, sequences, keys, page_size;
  i64 row_steps[3];
  int top_left;
  i64 before, after;  // The keys that a query sees on either side of its diagonal.
  float scale, softcap;
  const u64* seed_tensor;
  u64 seed;
  u32 dropout_threshold;
  float dropout_factor;
  const float *k_scales, *v_scales;
  i64 k_scales_stride, v_scales_stride;
  float k_scale, v_scale;
};

template <int kLength>
constexpr int kOwn = (kLength + kTeam * kRun - 1) / (kTeam * kRun) * kRun;
constexpr int kOwnQ = kOwn<kHeadQ>, kOwnV = kOwn<kHeadV>;

struct Query {
  int b, h, i;
  i64 first_key;  // Among packed keys.
  int diagonal, begin, end;
};

// `batch` and `token` are its place in Q. A spare token sees no key.
KD_DEVICE Query find_query(const Attention& p, int batch, int head, int token) {
  int b = batch, i = token, queries = p.tokens, keys = p.keys;
  if (p.cu_seqlens_q) {
    b = sequence_of(p.cu_seqlens_q, p.cu_seqlens_q_stride, p.sequences, token);
    if (b == p.sequences) return {};
    i = token - p.cu_seqlens_q[b * p.cu_seqlens_q_stride];
    queries = p.cu_seqlens_q[(b + 1) * p.cu_seqlens_q_stride] - (token - i);
  }
  const int first_key = p.cu_seqlens_k ? p.cu_seqlens_k[b * p.cu_seqlens_k_stride] : 0;
  if (p.cu_seqlens_k) keys = p.cu_seqlens_k[(b + 1) * p.cu_seqlens_k_stride] - first_key;
  if (p.seqlens_k) keys = p.seqlens_k[b * p.seqlens_k_stride];
  const int diagonal = p.top_left ? i : i + keys - queries;
  const int begin = int(clamp<i64>(diagonal - p.before, 0, keys));
  return {b, head, i, first_key, diagonal, begin, int(clamp<i64>(diagonal + p.after + 1, 0, keys))};
}

template <class T>
KD_DEVICE const T* key_row(const Attention& p, const Query& query, const T* tensor, const i64* strides,
                           int j) {
  i64 batch = p.cu_seqlens_k ? 0 : query.b, token = query.first_key + j;
  if (p.block_table) {
    batch = p.block_table[query.b * p.block_table_strides[0] + j / p.page_size * p.block_table_strides[1]];
    token = j % p.page_size;
  }
  return tensor + batch * strides[0] + query.h / p.group * strides[1] + token * strides[2];
}

KD_DEVICE int column_of(int n) { return (n / kRun * kTeam + member()) * kRun + n % kRun; }

// This lane's elements of a row of kLength. Those beyond its end are left as they are.
template <int kLength, class T>
KD_DEVICE void read(float (&mine)[kOwn<kLength>], const T* row, i64 stride) {
  KD_UNROLL
  for (int first = 0; first < kOwn<kLength>; first += kRun) {
    if (kLength % (kTeam * kRun) != 0 && column_of(first) >= kLength) continue;
    const auto run = load<Vec<T, kRun>>(row + column_of(first) * (kRun > 1 ? 1 : stride));
    KD_UNROLL
    for (int n = 0; n < kRun; ++n) mine[first + n] = widened(run[n]);
  }
}

// -inf for a hidden key. `slope` is multiplied by the derivative.
KD_DEVICE float modified(const Attention& p, const Query& query, int j, float score, float& slope) {
  if constexpr (kSoftcap) {
    const float tanh = fast_tanh(score / p.softcap);
    score = p.softcap * tanh, slope *= 1.f - tanh * tanh;
  }
  if constexpr (kBias != 0) {
    const i64* strides = p.bias_strides;
    const float bias =
        widened(p.bias[query.b * strides[0] + query.h * strides[1] + query.i * strides[2] + j * strides[3]]);
    if (kBias == 2 && bias == 0.f) return -infinity();
    if (kBias == 1) score = bias == -infinity() ? bias : score + bias;
  }
  if (p.slopes) {
    const float alibi = widened(p.slopes[query.b * p.slopes_strides[0] + query.h * p.slopes_strides[1]]);
    score -= alibi * abs(query.diagonal - j);
  }
  slope *= score_mod_slope(p, score, query.b, query.h, query.i, j);
  return mask_mod(p, query.b, query.h, query.i, j) ? score_mod(p, score, query.b, query.h, query.i, j)
                                                   : -infinity();
}

KD_DEVICE u64 split_mix(u64 x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

KD_DEVICE bool is_dropped(const Attention& p, const Query& query, u32 j) {
  const u64 key =
      split_mix(split_mix(p.seed_tensor ? *p.seed_tensor : p.seed) + (u64(query.b) << 32) + query.h);
  u32 x = u32(key) + query.i * 0xc13fa9a9u + j * 0x91e10da5u;
  x = (x ^ x >> 16 ^ (u32(key >> 32) + query.i)) * 0x21f0aaadu;
  return (x ^ x >> 15) * 0x735a2d97u < p.dropout_threshold;
}

}  // namespace kd::screen
