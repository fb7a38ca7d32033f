// Joins the parts of attention whose keys were split: each is weighted by its share of the whole sum, which
// their denominators tell. The order is fixed, so every run gives the same bits.
//
// With kHasShares it finds the cuts anew, while attention still runs, and its first blocks are the guard.
#include "fmha/forward/guard.h"
#include "fmha/forward/shares.h"
#include "tile/softmax.h"

namespace kd::fmha {

using Mixture = PartialRow<4>;

KD_CONSTANT(kHasShares, false);
KD_CONSTANT(kPartsAtOnce, 4);  // That a thread loads before it adds any.

struct Shared {
  // Each thread's Mixture, with no padding: two blocks must fit beside attention's. Before that, `block_any`.
  Vec<float, 4> values[kThreads];
  Denominator denominators[kThreads];
  Share share;
};
KD_SHARED_BYTES(sizeof(Shared));

struct Params : Guarded, Schedule {
  const float *parts, *denominators;  // Both [row][split]. A part is divided by its denominator's sum.
  int rows, splits;                   // Without shares.
  Divisor group, head_rows, sequence_heads;
  Divisor copies;  // The blocks here for each of attention's.
};

// Rows with the same number of parts. They are counted through the batch, the KV heads and then as in work.h.
struct Span {
  int first_row, rows, first_part, splits;
  int block, blocks;  // That share them.
};

// The threads form crews, each a row wide. Where there are many parts, several crews divide those of a row.
constexpr int kCrewSize = kDimV / 4, kCrews = kThreads / kCrewSize;

KD_DEVICE Mixture mixture_of(Vec<float, 4> v, Denominator denominator) {
  return {{v[0], v[1], v[2], v[3]}, denominator};
}

KD_DEVICE Mixture gather(const Params& p, i64 first_part, int splits, int first_split, int crews,
                         int column) {
  const Mixture nothing = {{}, {-infinity(), 0.f}};
  Mixture mixture = nothing;
  for (int first = first_split; first < splits; first += kPartsAtOnce * crews) {
    Mixture parts[kPartsAtOnce];
    KD_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const int split = first + i * crews;
      const i64 part = first_part + split;
      parts[i] = nothing;
      if (split >= splits) continue;
      parts[i] = mixture_of(load<Vec<float, 4>>(p.parts + part * kDimV + column),
                            load<Denominator>(p.denominators + 2 * part));
    }
    KD_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) mixture.add(parts[i], parts[i].denominator.sum);
  }
  return mixture;
}

KD_DEVICE void store_mixture(const Params& p, int row, int column, const Mixture& mixture) {
  const int heads_before = p.head_rows.divide(row), batch = p.sequence_heads.divide(heads_before);
  const int within = row - heads_before * p.head_rows.value, token = p.group.divide(within);
  const int head = (heads_before - batch * p.kv_heads - token) * p.group.value + within;
  Element* out = p.out + offset_of(p.out_strides, batch, head, token);
  const float reciprocal = mixture.denominator.reciprocal();
  KD_UNROLL
  for (int i = 0; i < 4 && column + i < kHeadV; ++i)
    out[(column + i) * p.out_strides[kColumn]] = from_float<Element>(mixture.values[i] * reciprocal);
  if (p.lse && column == 0) p.lse[offset_of(p.lse_strides, batch, head, token)] = mixture.denominator.lse();
}

// The tile of rows in which this block's share begins. All that begin there divide its rows.
KD_DEVICE Span span_at_cut(const Params& p, Share& share) {
  const int block = p.copies.divide(block_x() - p.guards),
            copy = block_x() - p.guards - block * p.copies.value;
  const int earlier = p.team_size.divide(block), member = block - earlier * p.team_size.value;
  find_share(p, earlier + 1, member, share);  // The first team begins at no cut.
  const Cut cut = share.begin;
  const Sequence& sequence = cut.sequence;
  if (cut.tile == 0) return {};
  const RowTile tile = row_tile_at(p, row_tiles_of(p, sequence, share.most_keys), cut.step, member);
  if (tile.head >= p.kv_heads || sequences_overlap(p) || is_spoilt(p, sequence)) return {};
  const int heads_before = (p.cu_seqlens_q ? 0 : sequence.batch) * p.kv_heads + tile.head;
  return {heads_before * p.head_rows.value + sequence.q_start * p.group.value + tile.first_row,
          min(sequence.seqlen_q * p.group.value - tile.first_row, p.tile_rows.value),
          cut.first_part,
          cut.splits,
          (cut.split - 1) * p.copies.value + copy,
          (cut.splits - 1) * p.copies.value};
}

KD_KERNEL(attention_merge) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  allow_next_launch();
  if (kHasShares && block_x() < p.guards) return guard(p);
  const Span span =
      kHasShares ? span_at_cut(p, shared.share) : Span{0, p.rows, 0, p.splits, block_x(), grid_x()};

  const int crew = thread_id() / kCrewSize, column = thread_id() % kCrewSize * 4;
  const int crews = clamp(ceil_div(span.splits, kPartsAtOnce), 1, kCrews);  // For each row.
  const int rows_at_once = kCrews / crews, own_row = crew / crews, member = crew - own_row * crews;
  await_previous_launch();

  for (i64 first = i64(span.block) * rows_at_once; first < span.rows; first += span.blocks * rows_at_once) {
    const i64 row = first + own_row;
    const bool valid = own_row < rows_at_once && row < span.rows;
    const i64 first_part = span.first_part + row * span.splits;
    Mixture mixture = gather(p, first_part, valid ? span.splits : 0, member, crews, column);
    shared.values[thread_id()] = bit_cast<Vec<float, 4>>(mixture.values);
    shared.denominators[thread_id()] = mixture.denominator;
    sync_block();
    if (valid && member == 0) {
      for (int other = thread_id() + kCrewSize; other < thread_id() + crews * kCrewSize; other += kCrewSize)
        mixture.add(mixture_of(shared.values[other], shared.denominators[other]));
      store_mixture(p, span.first_row + int(row), column, mixture);
    }
    sync_block();
  }
}

}  // namespace kd::fmha
