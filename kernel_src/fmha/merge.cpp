// Joins the parts of attention whose keys were split: each is weighted by its share of the whole sum, which
// the LSEs tell. The order is fixed, so every run gives the same bits.
//
// A block takes one row at a time. Its threads form teams, each a row wide, that divide the parts.
#include "arch/arch.h"

namespace kd::fmha {

using Values = Vec<float, 4>;
constexpr int kTeamSize = kDimV / 4, kTeams = kThreads / kTeamSize;

// A weighted sum of parts. The weights are relative to the part with the LSE `top`.
struct Mixture {
  Values values;
  float top, weight;

  KD_DEVICE void add(const Mixture& other) {
    const float raised = max(top, other.top), base = raised == -infinity() ? 0.f : raised;
    const float own = fast_exp2((top - base) * kLog2e), theirs = fast_exp2((other.top - base) * kLog2e);
    KD_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = fma(values[i], own, other.values[i] * theirs);
    weight = fma(weight, own, other.weight * theirs);
    top = raised;
  }
};
static_assert(sizeof(Mixture) * kThreads == kSharedBytes);

KD_DEVICE void merge(const Params& p) {
  constexpr int kBatched = 4;  // Loads in flight.
  Mixture* shared = reinterpret_cast<Mixture*>(shared_memory());
  const int team = thread_id() / kTeamSize, column = thread_id() % kTeamSize * 4;
  await_previous_launch();
  allow_next_launch();

  for (int row = block_x(); row < p.rows; row += grid_x()) {
    Mixture mixture = {{}, -infinity(), 0.f};
    for (int first = team; team < kTeams && first < p.splits; first += kBatched * kTeams) {
      Mixture parts[kBatched];
      KD_UNROLL
      for (int i = 0; i < kBatched; ++i) {
        const i64 part = i64(row) * p.splits + first + i * kTeams;
        parts[i] = {{}, -infinity(), 0.f};
        if (first + i * kTeams < p.splits)
          parts[i] = {load<Values>(p.parts + part * kDimV + column), p.part_lse[part], 1.f};
      }
      KD_UNROLL
      for (int i = 0; i < kBatched; ++i) mixture.add(parts[i]);
    }
    shared[thread_id()] = mixture;
    sync_block();

    if (team == 0) {
      for (int other = 1; other < min(kTeams, p.splits); ++other)
        mixture.add(shared[other * kTeamSize + thread_id()]);
      const int heads_before = p.tokens.divide(row), batch = p.heads.divide(heads_before);
      const int head = heads_before - batch * p.heads.value, token = row - heads_before * p.tokens.value;
      const auto offset = [&](const i64* strides) {
        return batch * strides[0] + head * strides[1] + token * strides[2];
      };
      const float reciprocal = mixture.weight == 0.f ? 0.f : fast_rcp(mixture.weight);
      KD_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (column + i < kHeadV) {
          p.out[offset(p.out_strides) + (column + i) * p.out_strides[3]] =
              from_float<Element>(mixture.values[i] * reciprocal);
        }
      }
      if (p.lse && column == 0)
        p.lse[offset(p.lse_strides)] = fma(fast_log2(mixture.weight), kLn2, mixture.top);
    }
    sync_block();
  }
}

}  // namespace kd::fmha

KD_KERNEL(attention_merge) { kd::fmha::merge(p); }
