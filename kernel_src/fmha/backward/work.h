// What a block of a backward kernel works on: a tile of keys of one KV head, and the queries that see them.
#pragma once

#include "fmha/backward/rows.h"
#include "fmha/common/scores.h"
#include "fmha/common/tile_map.h"
#include "tile/global.h"

namespace kd::fmha {

KD_CONSTANT(kDeterministic, false);
KD_CONSTANT(kSparse, false);  // See tile_map.h.
KD_CONSTANT(kWideDk, true);   // As kWideStores.
KD_CONSTANT(kWideDv, true);

// `out` and `lse` are the forward pass's, and only prepare.cpp reads them.
struct BackwardProblem : Problem, Rows, TileMap {
  const Element* dout;  // Its rows are aligned, as Q's are.
  i64 dout_strides[4];
  Element *dk, *dv;
  i64 dk_strides[4], dv_strides[4];
  float host_scale;  // For `with_scale`.
};

struct KeyWork : Sequence {
  int head, first_key;  // A KV head.
};

// False for a number that stands for no keys. A head's tiles come in order, which under a causal mask puts
// the longest first. Those beyond `seqlens_k` count, since their gradients must be written.
KD_DEVICE bool find_keys(const Problem& p, int item, KeyWork& work) {
  auto [head, tile] = place_of(p, item);
  int batch = p.heads.divide(head);
  work.head = head - batch * p.heads.value;
  if (p.cu_seqlens_k) batch = sequence_of_tile(p, p.cu_seqlens_k, tile, kBlockN);
  static_cast<Sequence&>(work) = find_sequence(p, batch);
  work.first_key = (tile - (p.cu_seqlens_k ? first_packed_tile(batch, work.k_start, kBlockN) : 0)) * kBlockN;
  return !p.cu_seqlens_k || work.first_key < work.seqlen_k;
}

// Those that see one of the keys, as far as the diagonal and the window tell.
KD_DEVICE Range queries_of(const Problem& p, const KeyWork& keys) {
  const int shift = diagonal(p, keys, 0), last_key = min(keys.first_key + kBlockN, keys.seqlen_k) - 1;
  const int first = max(keys.first_key - shift - p.window_right, 0);
  const int last = min(last_key - shift + p.window_left, keys.seqlen_q - 1);
  return keys.first_key <= last_key && first <= last ? Range{first, last + 1} : Range{0, 0};
}

// The tiles of keys add to a tile of dQ in their order.
KD_DEVICE int turn_of(const KeyWork& keys) { return u32(keys.first_key) / kBlockN; }

// With kSparse, where the line starts of the sequence's tile of keys number `tile`.
KD_DEVICE int line_of(const BackwardProblem& p, const KeyWork& keys, int tile) {
  const int earlier = p.cu_seqlens_k ? first_packed_tile(keys.batch, keys.k_start, kBlockN) : 0;
  return line_at(p, keys.batch, keys.head, earlier + tile);
}

// The block's steps: the tiles of queries that see one of its keys, each for all the heads of the group.
// With kSparse a whole wave must walk.
//
// They go from the last tile to the first. So under any mask a block comes to a tile about when the block
// before it does, and with kDeterministic seldom waits for it.
struct Walk {
  Work work;
  int steps_left, members_left;
  int place = 0;  // In its line.

  KD_DEVICE Walk(const BackwardProblem& p, const KeyWork& keys) {
    const Range queries = queries_of(p, keys);
    work = {keys, keys.head * p.group.value, (queries.end - 1) / kBlockM * kBlockM, 0};
    int tiles = ceil_div(queries.end, kBlockM) - queries.begin / kBlockM;
    if constexpr (kSparse) {
      place = line_of(p, keys, turn_of(keys));
      place += tiles = word_at(p, place);
      take_listed(p);
    }
    steps_left = tiles * p.group.value, members_left = p.group.value;
  }

  KD_DEVICE bool done() const { return steps_left <= 0; }
  KD_DEVICE Walk next(const BackwardProblem& p) const {
    Walk walk = *this;
    --walk.steps_left, ++walk.work.head;
    if (--walk.members_left > 0) return walk;
    walk.members_left = p.group.value, walk.work.head -= p.group.value, walk.work.first_row -= kBlockM;
    if (kSparse) --walk.place, walk.take_listed(p);
    return walk;
  }

 private:
  KD_DEVICE void take_listed(const TileMap& p) {
    const ListedTile tile = decode(word_at(p, place));
    work.first_row = tile.first, work.masking = tile.masking;
  }
};

// With kSparse: a bit for each of 32 tiles of keys, which is set if that one adds to this tile of dQ.
KD_DEVICE u32* takers_of(const BackwardProblem& p, const KeyWork& keys, int first_row, int word) {
  return in_global(p.takers) + line_of(p, keys, word) + u32(first_row) / kBlockM;
}

// The turn that follows that of the last earlier tile of keys to add to this dQ. 0 if there is none.
KD_DEVICE int turn_to_await(const BackwardProblem& p, const KeyWork& keys, const Work& work) {
  const int own = turn_of(keys);
  if (!kSparse) return visible_keys(p, work, work.first_row).begin >= keys.first_key ? 0 : own;
  u32 earlier = (1u << own % 32) - 1;
  KD_NO_UNROLL
  for (int word = own / 32; word >= 0; --word, earlier = ~0u) {
    int turn = 32 * word;
    if (u32 takers = *takers_of(p, keys, work.first_row, word) & earlier) {
      KD_UNROLL
      for (int bits = 16; bits > 0; bits /= 2) {
        if (takers >> bits) takers >>= bits, turn += bits;
      }
      return turn + 1;
    }
  }
  return 0;
}

KD_DEVICE void await_own_turn(const BackwardProblem& p, const KeyWork& keys, const Work& work, int tile) {
  if (const int turn = turn_to_await(p, keys, work)) await_turn(p.turns + tile, turn);
}

// A wave's sums as a part of dK or dV, from that key and column of the block's tile on.
template <int kHeadSize, bool kWide, class Sums>
KD_DEVICE void store_keys(const BackwardProblem& p, const KeyWork& keys, Element* tensor, const i64* strides,
                          Sums& sums, int first_key, int column, float factor) {
  const int room = p.cu_seqlens_k ? keys.seqlen_k : p.seqlen_k;
  KD_UNROLL
  for (int slot = 0; slot < Sums::kSlots; ++slot) {
    const int key = keys.first_key + first_key + Sums::row(slot);
    Element* to = in_global(tensor) + offset_of(strides, keys.batch, keys.head, keys.k_start + key);
    store_row<kWide>(to + column * strides[kColumn], strides[kColumn], kHeadSize - column, key < room, sums,
                     slot, factor * soundness(p, keys));
  }
}

}  // namespace kd::fmha
