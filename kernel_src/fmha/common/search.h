// Finds the tiles of tile_map.h. A block writes one line, and each of its waves judges a tile at a time.
//
// Most tiles are judged by the bounds of `mask_mod`. Where those leave doubt, and for a bias, the pairs are
// tried until both a shown and a hidden one have been met.
#pragma once

#include "fmha/common/mask_bounds.h"
#include "fmha/common/scores.h"
#include "fmha/common/tile_map.h"
#include "tile/prefix.h"

namespace kd::fmha {

constexpr int kShows = 1, kHides = 2, kMixed = kShows | kHides;  // A verdict on some pairs.
constexpr int kFaults = 4;  // In a tile's verdict: an index may be outside its tensor.
constexpr int kRun = 16;    // The keys that a lane tries together.

struct SearchShared {
  i64 wave_totals[kThreads / kWaveSize];
  u8 verdicts[kThreads];
};
KD_SHARED_BYTES(sizeof(SearchShared));

// The pairs of a tile that exist. Neither range is empty.
struct Box {
  Range tokens, keys;

  KD_DEVICE Bounds<int> i() const { return {tokens.begin, tokens.end - 1}; }
  KD_DEVICE Bounds<int> j() const { return {keys.begin, keys.end - 1}; }
};

// `of_run(token, first key)` gives a verdict. Rows go from both ends inwards, where a change shows soonest.
template <int kAtOnce, class OfRun>
KD_DEVICE int try_pairs(const Box& box, OfRun of_run) {
  constexpr int kAcross = ceil_div(kBlockN, kRun);
  const int rows = box.tokens.end - box.tokens.begin;
  int verdict = 0;
  KD_NO_UNROLL
  for (int first = 0; first < rows * kAcross && verdict != kMixed; first += kAtOnce * kWaveSize) {
    int own = 0;
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 run = first + i * kWaveSize + lane_id(), row = min<u32>(run / kAcross, rows - 1);
      own |= of_run(row % 2 ? box.tokens.end - 1 - row / 2 : box.tokens.begin + row / 2,
                    box.keys.begin + run % kAcross * kRun);
    }
    verdict |= wave_any(own & kShows) * kShows | wave_any(own & kHides) * kHides;
  }
  return verdict;
}

template <int kAtOnce, class OfPair>
KD_DEVICE int try_each_pair(const Box& box, OfPair of_pair) {
  return try_pairs<kAtOnce>(box, [&](int token, int first_key) {
    int verdict = 0;
    KD_UNROLL
    for (int i = 0; i < kRun; ++i) verdict |= of_pair(token, min(first_key + i, box.keys.end - 1));
    return verdict;
  });
}

// A pair with an index outside its tensor is neither skipped nor taken as shown, so that it gives its NaN.
KD_DEVICE int judge_mod(const Problem& p, int batch, int head, const Box& box) {
  const Bounds<bool> shown = mask_bounds(p, batch, head, box.i(), box.j()),
                     fault = fault_bounds(p, batch, head, box.i(), box.j());
  if (uniform(shown.low == shown.high && !fault.high)) return uniform(shown.low) ? kShows : kHides;
  return try_each_pair<1>(box, [&](int token, int key) {
    const int verdict = mask_mod(p, batch, head, token, key) ? kShows : kHides;
    return mask_mod_fault(p, batch, head, token, key) ? kMixed : verdict;
  });
}

KD_DEVICE int judge_bias(const Problem& p, const Work& work, int head, Box box) {
  if (p.bias_strides[kToken] == 0 || p.last_bias_row == 0) box.tokens.end = box.tokens.begin + 1;
  const auto row = [&](int token) { return bias_row(p, work, {token, head}); };
  // Here `bias_aligned` is to 16 bytes.
  if (!p.bias_aligned || (box.keys.begin | box.keys.end) % kRun || box.keys.end > p.last_bias_key + 1)
    return try_each_pair<2>(
        box, [&](int token, int key) { return bias_at(p, row(token), key) ? kShows : kHides; });
  return try_pairs<5>(box, [&](int token, int first_key) {
    const auto words = load<Vec<u32, 4>>(row(token) + min(first_key, box.keys.end - kRun));
    u32 any = 0, zeros = 0;
    KD_UNROLL
    for (int i = 0; i < 4; ++i) any |= words[i], zeros |= (words[i] - 0x01010101) & ~words[i] & 0x80808080;
    return (any ? kShows : 0) | (zeros ? kHides : 0);
  });
}

KD_DEVICE int judge(const Problem& p, const Work& work, int heads, const Box& box) {
  int verdict = 0;
  KD_NO_UNROLL
  for (int head = work.head * heads; head < (work.head + 1) * heads && verdict != kMixed; ++head) {
    const int of_mod = judge_mod(p, work.batch, head, box);
    const int of_bias = kBooleanBias && of_mod != kHides ? judge_bias(p, work, head, box) : kShows;
    verdict |= (of_mod & of_bias & kShows) | ((of_mod | of_bias) & kHides);
  }
  const bool may_fault = kModsRead && verdict == kMixed;
  KD_NO_UNROLL
  for (int head = work.head * heads; may_fault && head < (work.head + 1) * heads; ++head)
    verdict |= fault_bounds(p, work.batch, head, box.i(), box.j()).high ? kFaults : 0;
  return verdict;
}

// The block's line, from `count` tiles of `size` keys or rows that start at `first`. `box_of` takes a tile's
// start, and so does `on_listed`.
template <class Params, class BoxOf, class OnListed>
KD_DEVICE void write_line(const Params& p, const Work& work, int first, int size, int count, BoxOf box_of,
                          OnListed on_listed) {
  SearchShared& shared = *reinterpret_cast<SearchShared*>(shared_memory());
  i32* line = p.lines + block_x() * p.line_length;
  int listed = 0;
  for (int done = 0; done < count; done += kThreads) {
    const int now = min(count - done, kThreads);
    KD_NO_UNROLL
    for (int tile = uniform(wave_id()); tile < now; tile += kThreads / kWaveSize) {
      const int verdict = judge(p, work, p.heads_in_line, box_of(first + (done + tile) * size));
      if (lane_id() == 0) shared.verdicts[tile] = verdict;
    }
    sync_block();
    const int verdict = thread_id() < now ? shared.verdicts[thread_id()] : kHides;
    const PrefixSums sums = block_sums(verdict & kShows, shared.wave_totals);
    if (const int start = first + (done + thread_id()) * size; verdict & kShows) {
      const Masking masking = verdict & kFaults ? kMayFault : verdict & kHides ? kMayHide : kShowsAll;
      line[1 + listed + sums.before] = encode({start, masking});
      on_listed(start);
    }
    listed += int(sums.total);
  }
  if (thread_id() > 0) return;
  line[0] = listed;
  if (listed == 0) line[1] = encode({-size, kShowsAll});  // For a kernel that must take one.
}

}  // namespace kd::fmha
