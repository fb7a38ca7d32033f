// A paged cache in hopper.cpp. A tile is made of pieces, each `piece_keys` keys of one page. Each lane looks
// up one, and the producer's waves copy them in turn: one wave alone would start them too slowly.
#pragma once

#include "fmha/forward/hopper_buffers.h"

namespace kd::fmha {

constexpr int kNoPage = -1;  // TMA reads it as zeros.

struct Piece {
  int page, row;
};

template <bool kEarly = false>
KD_DEVICE Piece piece_at(const Params& p, const Work& work, int key) {
  if (key + p.piece_keys <= first_live_key(p, work) || key >= work.seqlen_k) return {kNoPage, 0};
  const int entry = p.page_size.divide(key);
  return {page_at<kEarly>(p, work, entry), key - entry * p.page_size.value};
}

// This lane's piece starts at that row of a tile, if the tile has so many.
KD_DEVICE int piece_start(const Params& p) { return lane_id() * p.piece_keys; }

KD_DEVICE Piece own_piece(const Params& p, const Work& work, int first_key) {
  return piece_at(p, work, piece_start(p) < kBlockN ? first_key + piece_start(p) : -kBlockN);
}

// The last `spare` rows of the tile are beyond the sequence, and become zeros. The rest of a page may hold
// NaN, which the mask takes out of the scores, but not out of the product with V.
template <class Tile>
KD_DEVICE void load_pieces(const Params& p, int wave, const TensorMap& map, Tile& tile, Barrier& full,
                           int head, const Piece& own, int spare = 0) {
  sync_wave();  // No lane is still waiting for the buffer's last phase.
  if (elect_lane()) full.arrive_and_expect(wave == 0 ? sizeof(Tile) : 0);
  const auto piece_of = [&](int lane) { return Piece{shuffle(own.page, lane), shuffle(own.row, lane)}; };
  const auto load_box = [&](const TensorMap& from, int page, int row, int to_row) {
    tile.template load_boxes<kCanSplit>(from, {page, head, row, 0}, full, to_row);
  };
  const int whole = spare > 0 ? kBlockN - p.piece_keys : kBlockN;
  KD_NO_UNROLL
  for (int lane = wave; lane * p.piece_keys < whole; lane += kProducerWaves) {
    const Piece piece = piece_of(lane);
    if (elect_lane()) load_box(map, piece.page, piece.row, lane * p.piece_keys);
  }
  if (spare <= 0) return;
  const Piece last = piece_of(whole / p.piece_keys);
  KD_NO_UNROLL
  for (int i = wave; i < p.piece_keys; i += kProducerWaves) {
    const int page = i < p.piece_keys - spare ? last.page : kNoPage;
    if (elect_lane()) load_box(p.v_row_map, page, last.row + i, whole + i);
  }
}

}  // namespace kd::fmha
