// Joins the parts of attention whose keys were split: each is weighted by its share of the whole sum, which
// their denominators tell. The order is fixed, so every run gives the same bits.
//
// The threads form teams, each a row wide. Where there are many parts, several teams divide those of a row.
#include "fmha/common/outputs.h"
#include "tile/softmax.h"

namespace kd::fmha {

using Mixture = PartialRow<4>;

KD_CONSTANT(kPartsAtOnce, 4);  // That a thread loads before it adds any.
KD_SHARED_BYTES(sizeof(Mixture) * kThreads);

struct Params : Outputs {
  const float *parts, *denominators;  // Both [row][split]. A part is divided by its denominator's sum.
  int rows, splits;
  Divisor heads, tokens, teams;  // `teams` share a row.
};

constexpr int kTeamSize = kDimV / 4, kTeams = kThreads / kTeamSize;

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
      if (split >= p.splits) continue;
      const auto v = load<Vec<float, 4>>(p.parts + part * kDimV + column);
      parts[i] = {{v[0], v[1], v[2], v[3]}, load<Denominator>(p.denominators + 2 * part)};
    }
    KD_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) mixture.add(parts[i], parts[i].denominator.sum);
  }
  return mixture;
}

KD_DEVICE void store_mixture(const Params& p, int row, int column, const Mixture& mixture) {
  const int heads_before = p.tokens.divide(row), batch = p.heads.divide(heads_before);
  const int head = heads_before - batch * p.heads.value, token = row - heads_before * p.tokens.value;
  Element* out = p.out + offset_of(p.out_strides, batch, head, token);
  const float reciprocal = mixture.denominator.reciprocal();
  KD_UNROLL
  for (int i = 0; i < 4 && column + i < kHeadV; ++i)
    out[(column + i) * p.out_strides[kColumn]] = from_float<Element>(mixture.values[i] * reciprocal);
  if (p.lse && column == 0) p.lse[offset_of(p.lse_strides, batch, head, token)] = mixture.denominator.lse();
}

KD_KERNEL(attention_merge) {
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
