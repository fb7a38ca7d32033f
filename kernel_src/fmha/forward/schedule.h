// Which work a block of the forward pass takes. A launch has one of three orders:
//
// - Numbered items, as in work.h. With kCanSplit the host may divide each one's keys into equal parts.
//   With kSparse order.cpp may rearrange them.
// - With kHasShares a share of the line in shares.h, for decoding with lengths that only the device knows.
// - With kHasList items from the list of survey.cpp, for the prompts of a call that has decodes too.
#pragma once

#include "arch/atomic.h"
#include "fmha/common/tile_map.h"
#include "fmha/common/work.h"
#include "fmha/forward/shares.h"

namespace kd::fmha {

KD_CONSTANT(kStages, 2);                 // The buffers for each of K and V.
KD_CONSTANT(kPrefetchTiles, 0);          // Those that go to the L2 cache while the launch ahead is ending.
KD_CONSTANT(kQueriesInRegisters, true);  // Else they stay in shared memory.
KD_CONSTANT(kHasShares, false);
KD_CONSTANT(kHasList, false);
KD_CONSTANT(kSparse, false);      // See tile_map.h.
KD_CONSTANT(kStartsEarly, true);  // The GPU can run a launch beside the one ahead.

struct Scheduled : Problem, Schedule, TileMap {};

// Prompts do not wait for the decodes ahead of them, which had waited for all else when they let them start.
constexpr bool kRunsBeside = kStartsEarly && kHasList;

KD_DEVICE int own_team(const Scheduled& p) { return p.team_size.divide(block_x()); }
KD_DEVICE int own_member(const Scheduled& p) { return block_x() - own_team(p) * p.team_size.value; }

// By the whole block, in place of `await_previous_launch`. A block may start while the launch ahead is ending
// and memory has time to spare: it then calls `prefetch`, with a share that may be stale.
template <class Prefetch>
KD_DEVICE void start_schedule(const Scheduled& p, bool prefetches, Share& share, Prefetch prefetch) {
  const auto await = [&] {
    if (kRunsBeside) fence_device();
    if (!kRunsBeside) await_previous_launch();
    allow_next_launch();
  };
  bool early = kPrefetchTiles > 0 && prefetches;
  if (!early) await();
  KD_NO_UNROLL
  for (;; early = false) {
    const Reading reading = kHasShares ? find_share(p, own_team(p), own_member(p), share) : Reading{};
    if (!early) return;
    prefetch();
    await();
    if (!kHasShares || !is_stale(p, reading)) return;
  }
}

// What follows takes this launch's end for that of both.
KD_DEVICE void end_schedule() {
  if (kRunsBeside && block_x() == 0) await_previous_launch();
}

// An item, or with shares a sequence and its step.
struct Cursor {
  int item, step;
};

KD_DEVICE Cursor first_cursor(const Scheduled& p, const Share& share) {
  return kHasShares ? Cursor{share.begin.sequence.batch, share.begin.step} : Cursor{block_x(), 0};
}

KD_DEVICE bool is_at(const Cut& cut, Cursor at) {
  return at.item == cut.sequence.batch && at.step == cut.step;
}

KD_DEVICE bool is_inside(const Scheduled& p, const Share& share, Cursor at) {
  if (!kHasShares) return at.item < (kHasList ? survey_of(p).prompt_tiles * p.heads.value : p.items);
  const Cut& end = share.end;
  return at.item == end.sequence.batch ? at.step < end.step + (end.tile > 0) : at.item < end.sequence.batch;
}

// It moves on to the next step. The first needs no table, so it may come before `await_previous_launch`.
KD_DEVICE bool take_step(const Scheduled& p, const Share& share, Cursor& at, Work& work) {
  const Cut &begin = share.begin, &end = share.end;
  static_cast<Sequence&>(work) =
      at.item == begin.sequence.batch ? begin.sequence : find_sequence<false>(p, at.item);
  const int row_tiles = row_tiles_of(p, work, share.most_keys);
  const RowTile tile = row_tile_at(p, row_tiles, at.step, own_member(p));
  work.head = tile.head, work.first_row = tile.first_row;
  work.own_tiles = {is_at(begin, at) ? begin.tile : 0, is_at(end, at) ? end.tile : kAllTiles};
  const bool is_cut = work.own_tiles.begin > 0 || work.own_tiles.end < kAllTiles;
  const Cut& cut = work.own_tiles.begin > 0 ? begin : end;
  work.split = is_cut ? cut.split : 0, work.splits = is_cut ? cut.splits : 1,
  work.first_part = cut.first_part;
  at = at.step + 1 < steps_of(p, row_tiles) ? Cursor{at.item, at.step + 1} : Cursor{at.item + 1, 0};
  return row_tiles > 0 && tile.head < p.kv_heads;
}

// The list takes the place of a head's tiles, in sections that are as much shorter.
KD_DEVICE bool find_listed(const Scheduled& p, int item, Work& work) {
  const int section_items = p.section_heads.value * survey_of(p).prompt_tiles;
  const int section = u32(item) / u32(section_items);
  const auto [head, step] = place_of(p, item + section * (p.section_items.value - section_items));
  const PromptTile listed = prompt_list(p)[step];
  static_cast<Sequence&>(work) = find_sequence(p, listed.batch);
  work.head = head, work.split = 0;
  return take_tile(p, listed.tile, work);
}

// For a cursor that `is_inside`. False where it stands for no rows. With shares the cursor moves on.
KD_DEVICE bool take_work(const Scheduled& p, const Share& share, Cursor& at, Work& work) {
  if (kHasShares) return take_step(p, share, at, work);
  return kHasList ? find_listed(p, at.item, work)
                  : find_work(p, kSparse ? item_in_turn(p, at.item) : at.item, work);
}

KD_DEVICE bool find_first_work(const Scheduled& p, const Share& share, Work& work) {
  Cursor at = first_cursor(p, share);
  return is_inside(p, share, at) && take_work(p, share, at, work);
}

// With kSparse, where the work's line starts.
KD_DEVICE int line_of(const Scheduled& p, const Work& work) {
  const int earlier = p.cu_seqlens_q ? first_tile(p, work.batch, work.q_start) : 0;
  return line_at(p, work.batch, work.head, p.tiles - 1 - earlier - ceil_div(work.first_row, kBlockM));
}

// Which of these tiles of keys are the block's.
KD_DEVICE Range share_of(const Scheduled& p, const Work& work, Range tiles) {
  if (!kCanSplit) return tiles;
  const int count = tiles.end - tiles.begin;
  if (kHasShares)
    return {tiles.begin + min(work.own_tiles.begin, count), tiles.begin + min(work.own_tiles.end, count)};
  const int share = p.splits.divide(count), longer = count - share * p.splits.value;
  const auto start = [&](int split) { return tiles.begin + split * share + min(split, longer); };
  return {start(work.split), start(work.split + 1)};
}

}  // namespace kd::fmha
