// Joins the parts of attention whose keys were split: each is weighted by its share of the whole sum, which
// their totals tell. The order is fixed, so every run gives the same bits.
//
// The threads form teams, each a row wide. Where there are many parts, several teams divide those of a row.
#include "fmha/total.h"

namespace kd::fmha {

using Values = Vec<float, 4>;
constexpr int kTeamSize = kDimV / 4, kTeams = kThreads / kTeamSize;

// A weighted sum of parts, not yet divided by the total's sum.
struct Mixture {
  Values values;
  Total total;

  // `factor` is for the other's values: those of a stored part are divided by its sum.
  KD_DEVICE void add(const Mixture& other, float factor = 1.f) {
    const float top = max(total.top, other.total.top);
    const float own = weight_of(total.top, top), theirs = weight_of(other.total.top, top);
    KD_UNROLL
    for (int i = 0; i < 4; ++i)
      values[i] = weighted(values[i], own) + weighted(other.values[i], theirs * factor);
    total = {top, fma(total.sum, own, other.total.sum * theirs)};
  }
};
static_assert(sizeof(Mixture) * kThreads == kSharedBytes);

KD_DEVICE Mixture gather(const Params& p, i64 row, int first_split, int column) {
  const Mixture nothing = {{}, {-infinity(), 0.f}};
  Mixture mixture = nothing;
  for (int first = first_split; first < p.splits; first += kPartsAtOnce * p.teams.value) {
    Mixture parts[kPartsAtOnce];
    KD_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const int split = first + i * p.teams.value;
      const i64 part = row * p.splits + split;
      parts[i] = nothing;
      if (split < p.splits)
        parts[i] = {load<Values>(p.parts + part * kDimV + column), load<Total>(p.part_totals + 2 * part)};
    }
    KD_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) mixture.add(parts[i], parts[i].total.sum);
  }
  return mixture;
}

KD_DEVICE void store_mixture(const Params& p, int row, int column, const Mixture& mixture) {
  const int heads_before = p.tokens.divide(row), batch = p.heads.divide(heads_before);
  const int head = heads_before - batch * p.heads.value, token = row - heads_before * p.tokens.value;
  const auto offset = [&](const i64* strides) {
    return batch * strides[0] + head * strides[1] + token * strides[2];
  };
  const float reciprocal = mixture.total.reciprocal();
  KD_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (column + i < kHeadV) {
      p.out[offset(p.out_strides) + (column + i) * p.out_strides[3]] =
          from_float<Element>(mixture.values[i] * reciprocal);
    }
  }
  if (p.lse && column == 0) p.lse[offset(p.lse_strides)] = mixture.total.lse();
}

KD_DEVICE void merge(const Params& p) {
  Mixture* shared = reinterpret_cast<Mixture*>(shared_memory());
  const int team = thread_id() / kTeamSize, column = thread_id() % kTeamSize * 4;
  const int rows_at_once = p.teams.divide(kTeams), own_row = p.teams.divide(team);
  const int member = team - own_row * p.teams.value;
  allow_next_launch();
  await_previous_launch();

  for (i64 first = i64(block_x()) * rows_at_once; first < p.rows; first += grid_x() * rows_at_once) {
    const bool valid = own_row < rows_at_once && first + own_row < p.rows;
    if (valid) shared[thread_id()] = gather(p, first + own_row, member, column);
    sync_block();
    if (valid && member == 0) {
      Mixture mixture = shared[thread_id()];
      for (int other = 1; other < p.teams.value; ++other)
        mixture.add(shared[thread_id() + other * kTeamSize]);
      store_mixture(p, int(first + own_row), column, mixture);
    }
    sync_block();
  }
}

}  // namespace kd::fmha

KD_KERNEL(attention_merge) { kd::fmha::merge(p); }
