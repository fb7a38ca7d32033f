// A paged cache in hopper.cpp. A tile is made of pieces, each `piece_keys` keys of one page, and each lane of
// a wave looks up one.
#pragma once

#include "fmha/hopper_buffers.h"

namespace kd::fmha {

constexpr int kNoPage = -1;  // The copy engine reads it as zeros.

struct Piece {
  int page, row;
};

template <bool kEarly = false>
KD_DEVICE Piece piece_at(const Params& p, const Work& work, int key) {
  if (u32(key) >= u32(work.seqlen_k)) return {kNoPage, 0};
  const int entry = p.page_size.divide(key);
  const i32* listed =
      p.block_table + work.batch * p.block_table_strides[0] + entry * p.block_table_strides[1];
  return {clamp(kEarly ? read_early(listed) : *listed, 0, p.last_page), key - entry * p.page_size.value};
}

// This lane's piece starts at that row of a tile, if the tile has so many.
KD_DEVICE int piece_start(const Params& p) { return lane_id() * p.piece_keys; }

KD_DEVICE Piece own_piece(const Params& p, const Work& work, int first_key) {
  return piece_at(p, work, piece_start(p) < kBlockN ? first_key + piece_start(p) : -1);
}

// The last `spare` rows of the tile are beyond the sequence, and become zeros. The rest of a page may hold
// NaN, which the mask takes out of the scores, but not out of the product with V.
template <class Tile>
KD_DEVICE void load_pieces(const Params& p, const TensorMap& map, Tile& tile, Barrier& filled, int head,
                           const Piece& own, int spare = 0) {
  sync_wave();  // No lane is still waiting for the buffer's last phase.
  if (elect_lane()) filled.arrive_and_expect(sizeof(Tile));
  KD_NO_UNROLL
  for (int lane = 0, row = 0; row < kBlockN; ++lane, row += p.piece_keys) {
    const Piece piece = {shuffle(own.page, lane), shuffle(own.row, lane)};
    if (row + p.piece_keys <= kBlockN - spare) {
      if (elect_lane()) tile.copy(map, filled, piece.page, head, piece.row, 0, row);
    } else {
      KD_NO_UNROLL
      for (int i = 0; i < p.piece_keys; ++i) {
        const int page = row + i < kBlockN - spare ? piece.page : kNoPage;
        if (elect_lane()) tile.copy(p.v_row_map, filled, page, head, piece.row + i, 0, row + i);
      }
    }
  }
}

}  // namespace kd::fmha
