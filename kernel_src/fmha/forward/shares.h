// Decoding's work, shared out by the lengths that are on the device.
//
// The sequences' tiles of keys form one line, and each team of blocks takes an equal stretch of it. A team's
// blocks have the same keys of different heads, so together they read whole pages. A sequence that has more
// tiles of rows than a team has blocks is on the line several times, once for each step.
//
// Every block finds the two cuts around its share by itself, which is sooner than a launch could tell it. The
// cuts depend on the lengths alone, so every run gives the same bits. merge.cpp joins what was cut.
#pragma once

#include "fmha/common/sequences.h"
#include "tile/prefix.h"

namespace kd::fmha {

// A call with both prompts and decodes has a launch for each. This is what survey.cpp tells them.
struct Survey {
  int teams;         // Fewer leave room for the prompts.
  int most_keys;     // A prompt with more would hold up the call, so it is on the line too.
  int prompt_tiles;  // So many of these follow.
  int item_counter;
};
struct PromptTile {
  int batch, tile;
};

struct Schedule {
  i32* survey;  // A Survey and its list. Null unless the call has two launches.
  Divisor team_size, tile_rows, tile_keys;
  int teams;         // 0 where there is no line.
  int most_queries;  // A sequence with more is a prompt.
  int kv_heads, token_rows;
  int part_rows;  // The most that a tile has.
  int gap;        // On the line ahead of each step, for what it costs to start one.
  int items;
};

KD_DEVICE Survey& survey_of(const Schedule& p) { return *reinterpret_cast<Survey*>(in_global(p.survey)); }
KD_DEVICE PromptTile* prompt_list(const Schedule& p) {
  return reinterpret_cast<PromptTile*>(&survey_of(p) + 1);
}

// The most keys that a tile of the sequence's rows sees.
template <class Params>
KD_DEVICE int most_keys_of(const Params& p, const Sequence& sequence) {
  const int live = visible_keys(p, sequence, sequence.seqlen_q - 1).end - first_live_key(p, sequence);
  return clamp(live, 0, p.window_left + p.window_right + min(sequence.seqlen_q, p.tile_rows.value));
}

template <class Params>
KD_DEVICE bool is_prompt(const Params& p, const Sequence& sequence, int most_keys) {
  return sequence.seqlen_q > p.most_queries && most_keys_of(p, sequence) <= most_keys;
}

using kd::ceil_div;
KD_DEVICE int ceil_div(int n, const Divisor& by) { return by.divide(n + by.value - 1); }

// For each KV head; none for a prompt.
template <class Params>
KD_DEVICE int row_tiles_of(const Params& p, const Sequence& sequence, int most_keys) {
  return is_prompt(p, sequence, most_keys) ? 0 : ceil_div(sequence.seqlen_q * p.token_rows, p.tile_rows);
}

KD_DEVICE int steps_of(const Schedule& p, int row_tiles) {
  return ceil_div(p.kv_heads * row_tiles, p.team_size);
}

// A tile of rows. Those of one head go side by side, so that the L2 cache serves all but one of them.
struct RowTile {
  int head, first_row;  // The head is beyond the last where a step has none for this block.
};
KD_DEVICE RowTile row_tile_at(const Schedule& p, int row_tiles, int step, int member) {
  const int index = step * p.team_size.value + member;
  const int head = row_tiles > 1 ? u32(index) / u32(row_tiles) : index;
  return {head, (index - head * row_tiles) * p.tile_rows.value};
}

// Where a share begins or ends: before that tile of keys, in that step of a sequence.
struct Cut {
  Sequence sequence;
  int step, tile;
  int split, splits, first_part;  // As in Work, if `tile` is not 0.
};

// In shared memory.
struct Share {
  Cut begin, end;
  int teams, most_keys;
  i64 wave_totals[kThreads / kWaveSize];
};

// What one thread reads for a share: all of it, while there are no more sequences than threads.
struct Reading {
  int teams, most_keys;
  Sequence first;

  template <class Params>
  static KD_DEVICE Reading of(const Params& p, int batch) {
    return {p.survey ? clamp(read_index(&survey_of(p).teams), 1, p.teams) : p.teams,
            p.survey ? read_index(&survey_of(p).most_keys) : 0,
            batch < p.batch ? find_sequence(p, batch) : Sequence{}};
  }
};

// By the whole block. Before `await_previous_launch` the share may be wrong, but stays inside the tensors,
// even if the threads read different values.
template <class Params>
KD_DEVICE Reading find_share(const Params& p, int team, int member, Share& share) {
  const int run = ceil_div(p.batch, kThreads);  // The sequences that each thread adds up.
  const int first = thread_id() * run, last = min(first + run, p.batch) - 1;
  const Reading reading = Reading::of(p, first);
  struct Extent {
    int step;
    i64 whole;
  };
  const auto extent_of = [&](const Sequence& sequence) {
    const int step = p.gap + max(ceil_div(most_keys_of(p, sequence), p.tile_keys), 1);
    return Extent{step, i64(steps_of(p, row_tiles_of(p, sequence, reading.most_keys))) * step};
  };
  const Extent leading = extent_of(reading.first);
  i64 own = leading.whole;
  for (int batch = first + 1; batch <= last; ++batch) own += extent_of(find_sequence(p, batch)).whole;
  if (thread_id() == 0) share.teams = reading.teams;
  const PrefixSums sums = block_sums(own, share.wave_totals);
  const i64 before = sums.before, total = sums.total;
  const i64 stretch = max(ceil_div<u64>(max(total - p.gap, 0), share.teams), 1);

  if (thread_id() == 0) share.most_keys = reading.most_keys;
  if (thread_id() == 0 && total == 0) share.begin = share.end = {};
  const auto place_at = [&](int side) { return min(p.gap + (team + side) * stretch, total); };
  const auto owns = [&](int side) { return u64(min(place_at(side), total - 1) - before) < u64(own); };
  KD_NO_UNROLL
  for (int side = !owns(0); side < 2 && owns(side); ++side) {
    Cut cut = {reading.first, 0, 0, 0, 1, 0};
    Extent extent = leading;
    i64 within = place_at(side) - before;
    while (cut.sequence.batch < last && within - (place_at(side) == total) >= extent.whole) {
      within -= extent.whole;
      extent = extent_of(cut.sequence = find_sequence(p, cut.sequence.batch + 1));
    }
    if (within >= extent.step) cut.step = int(u64(within) / u32(extent.step));
    cut.tile = max(int(within - i64(cut.step) * extent.step) - p.gap, 0);
    if (cut.tile > 0) {
      const u32 most = u32(min(stretch, extent.step));
      const int ahead = ceil_div<u32>(cut.tile, most);
      cut.split = ahead - side, cut.splits = ahead + ceil_div<u32>(extent.step - p.gap - cut.tile, most);
      // No team begins two steps that are cut, and n parts have n - 1 cuts. So the parts never overlap.
      cut.first_part = 2 * (member * (p.teams - 1) + team - cut.split) * p.part_rows;
    }
    (side ? share.end : share.begin) = cut;
  }
  sync_block();
  return reading;
}

// By the whole block: whether a share may have to be found again. That takes three times as long as this.
template <class Params>
KD_DEVICE bool is_stale(const Params& p, const Reading& old) {
  const Reading now = Reading::of(p, thread_id());
  return block_any(p.batch > kThreads || now.teams != old.teams || now.most_keys != old.most_keys ||
                   now.first.q_start != old.first.q_start || now.first.seqlen_q != old.first.seqlen_q ||
                   now.first.k_start != old.first.k_start || now.first.seqlen_k != old.first.seqlen_k);
}

}  // namespace kd::fmha
