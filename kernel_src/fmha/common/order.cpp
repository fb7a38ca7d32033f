// Orders the items of a sparse mask, so that all blocks end together. One block does it.
//
// Sorting by length would part the neighbours that share keys in the L2 cache. So an item keeps its place,
// unless it is too long to start that late.
#include "arch/atomic.h"
#include "fmha/common/places.h"
#include "fmha/common/tile_map.h"
#include "tile/prefix.h"

namespace kd::fmha {

struct Params : TileMap {
  i32* item_counter;  // Null, or to be cleared.
  int tiles, whole_sections;
  Divisor heads, section_items, section_heads, last_section_heads;
  int items, slots;
};

constexpr float kSlack = 2.f;  // An item starts so many of its lengths before the end.

struct Shared {
  i64 wave_totals[kThreads / kWaveSize];
  int starts[kThreads];  // For each stretch of time.
};
KD_SHARED_BYTES(sizeof(Shared));

// Calls visit(item, its length in tiles), where starting it counts as one.
template <class Visit>
KD_DEVICE void for_each_item(const Params& p, Visit visit) {
  constexpr int kAtOnce = 4;
  for (i64 first = thread_id(); first < p.items; first += kAtOnce * kThreads) {
    int lengths[kAtOnce];
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const Place place = place_of(p, int(min(first + i * kThreads, p.items - 1)));
      const int batch = p.heads.divide(place.head);
      lengths[i] = p.lines[line_at(p, batch, place.head - batch * p.heads.value, place.step)] + 1;
    }
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < p.items) visit(int(first) + i * kThreads, lengths[i]);
    }
  }
}

KD_KERNEL(attention_order) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.starts[thread_id()] = 0;
  await_previous_launch();
  allow_next_launch();
  if (p.item_counter && thread_id() == 0) *p.item_counter = 0;
  i64 own = 0;
  for_each_item(p, [&](int, int length) { own += length; });
  const float per_tile = kSlack * p.slots / float(block_sums(own, shared.wave_totals).total);
  const float per_item = 1.f / p.items;
  // The launch lasts from 0 to 1. Items that should start before it come first, the longest ahead.
  const auto start_of = [&](int item, int length) {
    const float time = min(item * per_item, fma(float(length), -per_tile, 1.f));
    return shared.starts + clamp(int(fma(time, 0.5f * kThreads, 0.5f * kThreads)), 0, kThreads - 1);
  };
  for_each_item(p, [&](int item, int length) { atomic_add(start_of(item, length), 1); });
  sync_block();
  const int before = int(block_sums(shared.starts[thread_id()], shared.wave_totals).before);
  shared.starts[thread_id()] = before;
  sync_block();
  for_each_item(p, [&](int item, int length) { p.order[atomic_add(start_of(item, length), 1)] = item; });
}

}  // namespace kd::fmha
