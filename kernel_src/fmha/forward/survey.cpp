// Tells the prompts of a packed call from its decodes, so that each kind gets its own kernel. One block does
// it.
//
// It lists the prompts' tiles, those with the most keys first. Times are counted in keys of such a tile.
#include "arch/atomic.h"
#include "fmha/forward/shares.h"

namespace kd::fmha {

struct Params : Sequences, Schedule {
  Divisor prompt_rows;  // Of a tile.
  int prompt_token_rows, prompt_heads, prompt_slots;
  int room;  // In the list. Only offsets that fall can need more.
  int fewest_teams;
};

constexpr float kDecodeTile = 0.66f;    // Its time, while memory keeps up.
constexpr float kWaitForMemory = 2.4f;  // How much longer it takes when all units decode.
// A prompt is cut if one tile of its rows would take so much longer than an even share of the whole call.
constexpr float kOutlasts = 1.5f;
constexpr int kFewKeys = 1024;
constexpr int kClasses = 128;  // Of lengths: four for each power of two.

struct Shared {
  i64 wave_totals[kThreads / kWaveSize];
  int class_tiles[kClasses];
};
KD_SHARED_BYTES(sizeof(Shared));
static_assert(kThreads >= kClasses);

KD_DEVICE int prompt_tiles_of(const Params& p, const Sequence& sequence) {
  return ceil_div(sequence.seqlen_q * p.prompt_token_rows, p.prompt_rows);
}
KD_DEVICE int class_of(const Params& p, const Sequence& sequence) {
  return kClasses - 1 -
         (bit_cast<int>(float(most_keys_of(p, sequence) + 1)) - bit_cast<int>(1.f)) / (1 << 21);
}

struct Times {
  float prompts, decodes;
};

// The sums are of integers, so that they do not depend on their order.
KD_DEVICE Times times_of(const Params& p, int most_keys, Shared& shared) {
  i64 prompts = 0, decodes = 0;
  for (int batch = thread_id(); batch < p.batch; batch += kThreads) {
    const Sequence sequence = find_sequence(p, batch);
    const Range middle = visible_keys(p, sequence, sequence.seqlen_q / 2);
    if (is_prompt(p, sequence, most_keys))
      prompts += i64(prompt_tiles_of(p, sequence)) * max(middle.end - middle.begin, p.prompt_rows.value);
    decodes += i64(row_tiles_of(p, sequence, most_keys)) * most_keys_of(p, sequence);
  }
  const auto total = [&](i64 own) {
    const float sum = float(block_sums(own, shared.wave_totals).total);
    sync_block();
    return sum;
  };
  return {total(prompts) * p.prompt_heads, total(decodes) * p.kv_heads * kDecodeTile * kWaitForMemory};
}

template <class Visit>
KD_DEVICE void for_each_prompt(const Params& p, int most_keys, Visit visit) {
  for (int batch = thread_id(); batch < p.batch; batch += kThreads) {
    const Sequence sequence = find_sequence(p, batch);
    if (is_prompt(p, sequence, most_keys)) visit(batch, class_of(p, sequence), prompt_tiles_of(p, sequence));
  }
  sync_block();
}

// The order within a class may change from run to run, which changes no result.
KD_DEVICE int list_prompts(const Params& p, int most_keys, Shared& shared) {
  int* tiles_of = shared.class_tiles;
  for_each_prompt(p, most_keys, [&](int, int kind, int tiles) { atomic_add(tiles_of + kind, tiles); });
  const bool has_class = thread_id() < kClasses;
  const auto [before, total] = block_sums(has_class ? u32(tiles_of[thread_id()]) : 0, shared.wave_totals);
  if (total > p.room) return 0;
  if (has_class) tiles_of[thread_id()] = int(before);
  sync_block();
  PromptTile* list = prompt_list(p);
  for_each_prompt(p, most_keys, [&](int batch, int kind, int tiles) {
    for (u32 at = atomic_add(tiles_of + kind, tiles); tiles > 0 && at < p.room; ++at)
      list[at] = {batch, --tiles};
  });
  return int(total);
}

KD_KERNEL(attention_survey) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_id() < kClasses) shared.class_tiles[thread_id()] = 0;
  await_previous_launch();
  allow_next_launch();
  int most_keys = 1 << 30;
  Times times;
  KD_NO_UNROLL
  for (bool cut = false;; cut = true) {
    times = times_of(p, most_keys, shared);
    if (cut) break;
    const float even_share =
        (times.prompts + (p.fewest_teams < p.teams ? times.decodes : 0.f)) / p.prompt_slots;
    most_keys = int(clamp(kOutlasts * even_share, float(kFewKeys), float(most_keys)));
  }
  const int tiles = list_prompts(p, most_keys, shared);
  // Half of the units keep memory busy. Decoding leaves as many as the prompts can use meanwhile.
  const int spare = int(min(times.prompts / (times.decodes + 1.f), 1.f) * p.teams + 0.5f);
  if (thread_id() == 0) survey_of(p) = {max(p.teams - spare, p.fewest_teams), most_keys, tiles, 0};
}

}  // namespace kd::fmha
