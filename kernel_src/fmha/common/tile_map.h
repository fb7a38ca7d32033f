// The tiles that `mask_mod` and a boolean bias leave, as search.h finds them anew in every call.
//
// Each work item has a line: the number of its tiles, and then those in rising order. Sequences and heads
// that the masks cannot tell apart share their lines.
#pragma once

#include "arch/arch.h"
#include "arch/hints.h"

namespace kd::fmha {

struct TileMap {
  i32* lines;   // Null where the masks hide nothing, or are not searched.
  i32* order;   // Null, or the items as order.cpp wants them started.
  u32* takers;  // See `takers_of` in the backward pass.
  int line_length, batch_lines, head_lines;
  int heads_in_line;  // The query heads that are searched for it.
};

// Where the line starts of a head's item number `step`.
KD_DEVICE int line_at(const TileMap& p, int batch, int head, int step) {
  return (batch * p.batch_lines + head * p.head_lines + step) * p.line_length;
}

// What `mask_mod` and a boolean bias may do to a tile. A fault is an index outside one of the mod's tensors.
enum Masking : int { kMayFault, kMayHide, kShowsAll };

struct ListedTile {
  int first;  // Its first key, or in the backward pass its first row.
  Masking masking;
};
KD_DEVICE int encode(ListedTile tile) { return 4 * tile.first + tile.masking; }
KD_DEVICE ListedTile decode(int entry) { return {entry >> 2, Masking(entry & 3)}; }

// By a whole wave.
KD_DEVICE int word_at(const TileMap& p, int place) { return uniform(in_global(p.lines)[place]); }

KD_DEVICE int item_in_turn(const TileMap& p, int turn) { return p.order ? in_global(p.order)[turn] : turn; }

}  // namespace kd::fmha
