// Turns the new Q and K by RoPE, and writes K and V into their cache. The first blocks serve Q, the next K,
// and the last V.
//
// A thread owns two runs of a row, in kHeads heads of one token. Its loads are under way while it looks up
// the token's place. Both members of a pair are in one thread, so Q's output may be its input.
#include "arch/fp8.h"
#include "arch/hints.h"
#include "arch/streaming.h"
#include "kv_append/places.h"

namespace kd::kv_append {

KD_TYPE(Element, bf16);
KD_TYPE(Stored, fp8);           // In the cache.
KD_CONSTANT(kHalfSplit, true);  // Else the members of a pair are neighbours.
KD_CONSTANT(kRun, 8);           // The elements of one access. 1 serves any strides.
KD_CONSTANT(kHeads, 2);         // Of one thread.

// Strides are by batch or page, token, head and column. A chunk is two runs, and a group the heads of a
// thread.
struct Params : Sequences {
  const Element *q, *k, *v;
  i64 q_strides[4], k_strides[4], v_strides[4];
  Element* q_out;
  i64 q_out_strides[4];
  Stored *k_cache, *v_cache;
  i64 k_cache_strides[4], v_cache_strides[4];
  const float *k_scales, *v_scales;  // For each head. Where one is null, the number below counts.
  i64 k_scales_stride, v_scales_stride;
  float k_scale, v_scale;
  int all_tokens, rotary_chunks;
  int heads[3], columns[3], first_blocks[3];  // These and the next are for Q, K and V.
  Divisor groups[3], chunks[3];
};

enum Part { kQ, kK, kV };
using Values = float[2 * kRun];

KD_DEVICE void turn(Values& values, const rope::Rotation (&rotations)[kRun]) {
  KD_UNROLL
  for (int pair = 0; pair < kRun; ++pair) {
    float &x = values[kHalfSplit ? pair : 2 * pair], &y = values[kHalfSplit ? pair + kRun : 2 * pair + 1];
    const auto [cos, sin] = rotations[pair];
    const float turned = fma(x, cos, -(y * sin));
    y = fma(y, cos, x * sin), x = turned;
  }
}

// NaN for one that `run` would refuse.
KD_DEVICE float scale_of(const float* scales, i64 stride, float number, int head) {
  const float scale = scales ? in_global(scales)[head * stride] : number;
  return scale >= 0x1p-126f && is_finite(scale) ? scale : not_a_number();
}

template <class T>
KD_DEVICE void store_run(T* to, const float* values, [[maybe_unused]] float scale) {
  constexpr int kPerWord = kRun > 1 && sizeof(T) < 4 ? 2 : 1;
  Vec<Unsigned<kPerWord * sizeof(T)>, kRun / kPerWord> words;
  KD_UNROLL
  for (int i = 0; i < kRun; i += kPerWord) {
    const float low = values[i], high = values[i + kPerWord - 1];
    if constexpr (kSame<T, fp8>) {
      words[i / kPerWord] = pack2_fp8(low / scale, high / scale);
    } else if constexpr (kPerWord == 2) {
      words[i / 2] = pack2<T>(low, high);
    } else {
      words[i] = bit_cast<Unsigned<sizeof(T)>>(from_float<T>(low));
    }
  }
  store_streaming(to, words);
}

// An item counts chunks fastest, then groups, then tokens.
template <Part kPart, class T>
KD_DEVICE void move(const Params& p, const Element* from, const i64* from_strides, T* to,
                    const i64* to_strides) {
  const int item = (block_x() - p.first_blocks[kPart]) * kThreads + thread_id();
  const int line = p.chunks[kPart].divide(item), chunk = item - line * p.chunks[kPart].value;
  const int flat = p.groups[kPart].divide(line), group = line - flat * p.groups[kPart].value;
  if (flat >= p.all_tokens) return;
  const int batch = p.tokens.divide(flat), token = flat - batch * p.tokens.value;
  const bool turns = kPart != kV && chunk < p.rotary_chunks;

  // Calls visit(i, run, head, offset within the token) for each run that exists.
  const auto for_each_run = [&](const i64* strides, auto visit) {
    KD_UNROLL
    for (int n = 0; n < 2 * kHeads; ++n) {
      const int i = n / 2, run = n % 2, head = group + i * p.groups[kPart].value;
      const int column = (kHalfSplit && turns ? chunk + run * p.rotary_chunks : 2 * chunk + run) * kRun;
      if (head < p.heads[kPart] && column < p.columns[kPart])
        visit(i, run, head, head * strides[2] + (kRun == 1 ? column * strides[3] : column));
    }
  };
  using Run = Vec<Element, kRun>;
  Run runs[kHeads][2] = {};
  from += batch * from_strides[0] + token * from_strides[1];
  for_each_run(from_strides,
               [&](int i, int run, int, i64 at) { runs[i][run] = load_streaming<Run>(from + at); });
  float scales[kHeads] = {};
  for_each_run(from_strides, [&](int i, int run, int head, i64) {
    if (!kSame<T, fp8> || run) return;
    scales[i] = kPart == kK ? scale_of(p.k_scales, p.k_scales_stride, p.k_scale, head)
                            : scale_of(p.v_scales, p.v_scales_stride, p.v_scale, head);
  });

  const Place place = place_of(p, batch, token);
  if (kPart != kQ && place.kind != Place::kInside) return;
  rope::Rotation rotations[kRun];
  if (turns) rope::find_rotations(rotations, p, place.position, chunk);
  Values values[kHeads];
  KD_UNROLL
  for (int i = 0; i < kHeads; ++i) {
    KD_UNROLL
    for (int e = 0; e < 2 * kRun; ++e) values[i][e] = to_float(runs[i][e / kRun][e % kRun]);
    if (turns) turn(values[i], rotations);
    if (place.kind == Place::kInside) continue;
    KD_UNROLL
    for (float& value : values[i]) value = place.kind == Place::kSpare ? 0.f : not_a_number();
  }

  to +=
      (kPart == kQ ? batch : place.page) * to_strides[0] + (kPart == kQ ? token : place.row) * to_strides[1];
  for_each_run(to_strides,
               [&](int i, int run, int, i64 at) { store_run(to + at, values[i] + run * kRun, scales[i]); });
}

KD_KERNEL(kv_append) {
  await_previous_launch();
  allow_next_launch();
  if (block_x() < p.first_blocks[kK]) {
    move<kQ>(p, p.q, p.q_strides, p.q_out, p.q_out_strides);
  } else if (block_x() < p.first_blocks[kV]) {
    move<kK>(p, p.k, p.k_strides, p.k_cache, p.k_cache_strides);
  } else {
    move<kV>(p, p.v, p.v_strides, p.v_cache, p.v_cache_strides);
  }
}

}  // namespace kd::kv_append
