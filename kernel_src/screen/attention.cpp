// Attention, one query and one key at a time. Tensors are [batch, head, token, column]; packed, the batch is
// 0, and paged, it is the page. Rows are numbered as they lie in the output, whose steps are `row_steps`.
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
struct Params : Rows {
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
  float* lse_distances;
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
KD_DEVICE Query find_query(const Params& p, int batch, int head, int token) {
  int b = batch, i = token, queries = p.tokens, keys = p.keys;
  if (p.cu_seqlens_q) {
    for (int after = p.sequences + 1; after - b > 1;) {
      const int middle = b + (after - b) / 2;
      if (p.cu_seqlens_q[middle * p.cu_seqlens_q_stride] <= token) {
        b = middle;
      } else {
        after = middle;
      }
    }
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
KD_DEVICE const T* key_row(const Params& p, const Query& query, const T* tensor, const i64* strides, int j) {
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

// -inf for a hidden key.
KD_DEVICE float modified(const Params& p, const Query& query, int j, float score) {
  if constexpr (kSoftcap) score = p.softcap * fast_tanh(score / p.softcap);
  if constexpr (kBias != 0) {
    const i64* strides = p.bias_strides;
    const float bias =
        widened(p.bias[query.b * strides[0] + query.h * strides[1] + query.i * strides[2] + j * strides[3]]);
    if (kBias == 2 && bias == 0.f) return -infinity();
    if (kBias == 1) score = bias == -infinity() ? bias : score + bias;
  }
  if (p.slopes) {
    const float slope = widened(p.slopes[query.b * p.slopes_strides[0] + query.h * p.slopes_strides[1]]);
    score -= slope * abs(query.diagonal - j);
  }
  return mask_mod(query.b, query.h, query.i, j) ? score_mod(score, query.b, query.h, query.i, j)
                                                : -infinity();
}

KD_DEVICE u64 split_mix(u64 x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

KD_DEVICE bool is_dropped(const Params& p, const Query& query, u32 j) {
  const u64 key =
      split_mix(split_mix(p.seed_tensor ? *p.seed_tensor : p.seed) + (u64(query.b) << 32) + query.h);
  u32 x = u32(key) + query.i * 0xc13fa9a9u + j * 0x91e10da5u;
  x = (x ^ x >> 16 ^ (u32(key >> 32) + query.i)) * 0x21f0aaadu;
  return (x ^ x >> 15) * 0x735a2d97u < p.dropout_threshold;
}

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
  float total = top != -infinity();
  for (int j = query.begin; wave_any(j < query.end); ++j) {
    float product = 0.f;
    if (j < query.end) {
      float key[kOwnQ] = {};
      read<kHeadQ>(key, key_row(p, query, p.k, p.k_strides, j), p.k_strides[3]);
      KD_UNROLL
      for (int n = 0; n < kOwnQ; ++n) product = fma(q[n], key[n], product);
    }
    product = team_sum(product);
    const float score = j < query.end ? modified(p, query, j, product * p.scale) : -infinity();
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
      const float term = weight * value[n];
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
