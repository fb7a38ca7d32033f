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
  int teams;         // 0 where there is no line: see schedule.h.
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
  int most_keys;
  i64 wave_totals[kThreads / kWaveSize];
};

struct PrefixSums {
  i64 before, total;
};

template <int kBit = 1>
KD_DEVICE PrefixSums wave_sums(PrefixSums sums) {
  if constexpr (kBit < kWaveSize) {
    const u64 low = shuffle_xor<kBit>(u32(sums.total)), high = shuffle_xor<kBit>(u32(sums.total >> 32));
    const i64 other = high << 32 | low;
    return wave_sums<2 * kBit>({sums.before + (lane_id() & kBit ? other : 0), sums.total + other});
  } else {
    return sums;
  }
}

// Of the threads before this one, and of all. A barrier must come before the next use of `wave_totals`.
KD_DEVICE PrefixSums block_sums(i64 own, i64* wave_totals) {
  PrefixSums sums = wave_sums({0, own});
  if (lane_id() == 0) wave_totals[wave_id()] = sums.total;
  sync_block();
  sums.total = 0;
  KD_UNROLL
  for (int wave = 0; wave < kThreads / kWaveSize; ++wave) {
    sums.total += wave_totals[wave];
    sums.before += wave < wave_id() ? wave_totals[wave] : 0;
  }
  return sums;
}

// By the whole block. Before `await_previous_launch` the share may be wrong, but stays inside the tensors.
template <class Params>
KD_DEVICE void find_share(const Params& p, int team, int member, Share& share) {
  const int teams = p.survey ? clamp(read_index(&survey_of(p).teams), 1, p.teams) : p.teams;
  const int most_keys = p.survey ? read_index(&survey_of(p).most_keys) : 0;
  const auto step_length = [&](const Sequence& sequence) {
    return p.gap + max(ceil_div(most_keys_of(p, sequence), p.tile_keys), 1);
  };
  const auto length_of = [&](const Sequence& sequence) {
    return i64(steps_of(p, row_tiles_of(p, sequence, most_keys))) * step_length(sequence);
  };

  // Each thread adds up a run of sequences.
  const int run = ceil_div(p.batch, kThreads), first = thread_id() * run,
            last = min(first + run, p.batch) - 1;
  Sequence leading = {};
  i64 own = 0;
  for (int batch = last; batch >= first; --batch) own += length_of(leading = find_sequence(p, batch));
  const auto [before, total] = block_sums(own, share.wave_totals);
  const u64 stretch = max(ceil_div<u64>(max(total - p.gap, 0), teams), 1);

  if (thread_id() == 0) share.most_keys = most_keys;
  if (thread_id() == 0 && total == 0) share.begin = share.end = {};
  KD_NO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const i64 place = min(p.gap + (team + side) * i64(stretch), total), sought = min(place, total - 1);
    if (sought < before || sought >= before + own) continue;
    Cut cut = {leading, 0, 0, 0, 1, 0};
    i64 start = before;
    while (cut.sequence.batch < last && sought >= start + length_of(cut.sequence)) {
      start += length_of(cut.sequence);
      cut.sequence = find_sequence(p, cut.sequence.batch + 1);
    }
    const int length = step_length(cut.sequence);
    if (place - start >= length) cut.step = int(u64(place - start) / u32(length));
    start += i64(cut.step) * length;
    cut.tile = max(int(place - start) - p.gap, 0);
    if (cut.tile > 0) {
      const int first_team = int(start / stretch), last_team = int((start + length - p.gap - 1) / stretch);
      cut.split = team - first_team, cut.splits = last_team - first_team + 1;
      // No team begins two steps that are cut, and n parts have n - 1 cuts. So the parts never overlap.
      cut.first_part = 2 * (member * (p.teams - 1) + first_team) * p.part_rows;
    }
    (side ? share.end : share.begin) = cut;
  }
  sync_block();
}

}  // namespace kd::fmha
