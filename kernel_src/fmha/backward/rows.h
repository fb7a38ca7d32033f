// What the launches of a backward pass keep for the query rows, in scratch memory.
//
// It is laid out in tiles of kBlockM rows: by query head, then by sequence. A packed sequence starts at the
// tile that `first_packed_tile` gives, so some tiles belong to none.
#pragma once

#include "fmha/common/outputs.h"
#include "fmha/common/queries.h"
#include "fmha/common/sequences.h"
#include "tile/totals.h"

namespace kd::fmha {

// With a score s, its probability is exp2(min(exponent, ceiling)). The exponent is (s - lse) log2(e) with
// kNaturalUnits; otherwise `lse` is in base 2 already, and it is s * to_exponent - lse.
struct alignas(16) Statistics {
  float lse[kBlockM];
  float ceiling[kBlockM];  // -inf in a row that sees no key or does not exist, and usually 0.
  float delta[kBlockM];    // The sum of dO O, less the gradient of the LSE.
};

struct Rows {
  float* statistics;
  float* dq_totals;                   // Still to be multiplied by the scale.
  int* turns;                         // A counter for each tile, with which its dQ is added up in order.
  int row_tiles, tiles_per_sequence;  // Of one head. The latter is for sequences that are not packed.
  const int* unsound;                 // Null, or whether survey.cpp has found a wrong offset.
};

// No prefix sum is needed if each sequence may waste one tile.
KD_DEVICE int first_packed_tile(int batch, int start, int tile_size) { return start / tile_size + batch; }

// The packed sequence that a tile of queries or of keys belongs to, if to any.
KD_DEVICE int sequence_of_tile(const Sequences& p, const i32* offsets, int tile, int tile_size) {
  int batch = 0;
  for (int end = p.batch; end - batch > 1;) {
    const int middle = (batch + end) / 2;
    const bool reached = first_packed_tile(middle, offsets[middle], tile_size) <= tile;
    batch = reached ? middle : batch, end = reached ? end : middle;
  }
  return batch;
}

template <class Params>
KD_DEVICE int first_row_tile(const Params& p, const Sequence& sequence) {
  return p.cu_seqlens_q ? first_packed_tile(sequence.batch, sequence.q_start, kBlockM)
                        : sequence.batch * p.tiles_per_sequence;
}

// The number of the tile that starts at a sequence's query `first_row`.
template <class Params>
KD_DEVICE int row_tile(const Params& p, const Sequence& sequence, int head, int first_row) {
  return head * p.row_tiles + first_row_tile(p, sequence) + u32(first_row) / kBlockM;
}

// The reverse. `first_row` may lie beyond the sequence.
struct RowTile : Sequence {
  int head, first_row;
};
template <class Params>
KD_DEVICE RowTile find_row_tile(const Params& p, int number) {
  const int head = number / p.row_tiles, tile = number - head * p.row_tiles;
  const Sequence sequence = find_sequence(
      p, p.cu_seqlens_q ? sequence_of_tile(p, p.cu_seqlens_q, tile, kBlockM) : tile / p.tiles_per_sequence);
  return {sequence, head, (tile - first_row_tile(p, sequence)) * kBlockM};
}

KD_DEVICE Statistics* statistics_of(const Rows& p, int tile) {
  return reinterpret_cast<Statistics*>(in_global(p.statistics)) + tile;
}
KD_DEVICE Totals<kDimQ> dq_totals_of(const Rows& p, int tile) {
  return {in_global(p.dq_totals) + i64(tile) * (kBlockM * kDimQ)};
}

// A factor for the gradients of a sequence: 1, or NaN if they depend on a wrong length or offset.
KD_DEVICE float soundness(const Rows& p, const Sequence& sequence) {
  return is_sound(sequence) && !(p.unsound && *p.unsound) ? 1.f : not_a_number();
}

}  // namespace kd::fmha
