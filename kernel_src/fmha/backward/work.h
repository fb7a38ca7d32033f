// What a block of a backward kernel works on: a tile of keys of one KV head, and the queries that see them.
#pragma once

#include "fmha/backward/rows.h"
#include "fmha/common/scores.h"
#include "tile/global.h"

namespace kd::fmha {

KD_CONSTANT(kDeterministic, false);
KD_CONSTANT(kWideDk, true);  // As kWideStores.
KD_CONSTANT(kWideDv, true);

// `out` and `lse` are the forward pass's, and only prepare.cpp reads them.
struct BackwardProblem : Problem, Rows {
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

// The block's steps: the tiles of queries that see one of its keys, each for all the heads of the group.
//
// They go from the last tile to the first. So under any mask a block comes to a tile about when the block
// before it does, and with kDeterministic seldom waits for it.
struct Walk {
  Work work;
  int steps_left, members_left;

  KD_DEVICE Walk(const Problem& p, const KeyWork& keys) {
    const int shift = diagonal(p, keys, 0), last_key = min(keys.first_key + kBlockN, keys.seqlen_k) - 1;
    const int first = max(keys.first_key - shift - p.window_right, 0);
    const int last = min(last_key - shift + p.window_left, keys.seqlen_q - 1);
    const bool any = keys.first_key <= last_key && first <= last;
    work = {keys, keys.head * p.group.value, last / kBlockM * kBlockM, 0};
    steps_left = any ? (last / kBlockM - first / kBlockM + 1) * p.group.value : 0;
    members_left = p.group.value;
  }

  KD_DEVICE bool done() const { return steps_left <= 0; }
  KD_DEVICE Walk next(const Problem& p) const {
    Walk walk = *this;
    --walk.steps_left, ++walk.work.head;
    if (--walk.members_left > 0) return walk;
    walk.members_left = p.group.value, walk.work.head -= p.group.value, walk.work.first_row -= kBlockM;
    return walk;
  }
};

// The tiles of keys add to a tile of dQ in their order. The first that its rows see waits for none.
KD_DEVICE int turn_of(const KeyWork& keys) { return u32(keys.first_key) / kBlockN; }
KD_DEVICE bool has_first_turn(const Problem& p, const KeyWork& keys, const Work& work) {
  return visible_keys(p, work, work.first_row).begin >= keys.first_key;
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
