// Rotary position embedding of Q and K in one launch: the first blocks serve Q, and the others K.
//
// A thread owns one chunk of a row, in kHeads heads of one token. It starts all its loads, finds the angles
// while they are under way, and then turns and stores. Both members of a pair are in one thread, so the
// output may be the input.
#include "arch/streaming.h"
#include "rope/params.h"

namespace kd::rope {

constexpr int kValues = kRuns * kRun;
constexpr int kPairs = kValues / 2;
constexpr int kPerWord = sizeof(Word) / sizeof(Element);
constexpr int kWords = kRun / kPerWord;
using Run = Vec<Word, kWords>;

// Strides are by batch, token, head and column.
template <class T>
struct View {
  T* data;
  const i64 (&strides)[4];
};

// A thread's place: its heads are `head`, `head + head_step` and so on.
struct Place {
  int batch, token, head, head_step, heads_left;
  int columns[kRuns];
};

// Calls `access(i, run, address)` for each run of the thread's heads that exists.
template <class T, class Access>
KD_DEVICE void for_each_run(const View<T>& view, const Place& at, int hdim, Access access) {
  const i64 step = at.head_step * view.strides[2];
  i64 row = at.batch * view.strides[0] + at.token * view.strides[1] + at.head * view.strides[2];
  KD_UNROLL
  for (int i = 0; i < kHeads; ++i, row += step) {
    KD_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int column = at.columns[run];
      const i64 offset = row + (kRun == 1 ? column * view.strides[3] : column);
      const bool exists = (i == 0 || i * at.head_step < at.heads_left) & (run == 0 || column < hdim);
      if (exists) access(i, run, view.data + offset);
    }
  }
}

// The first column of a chunk's run. Chunks past the rotary width are only copied.
KD_DEVICE int column_of(const Params& p, int chunk, int run) {
  const int copied = chunk - p.rotary_chunks;
  if (copied >= 0)
    return p.rotary_chunks * kValues + (copied + run * (p.chunks.value - p.rotary_chunks)) * kRun;
  return kHalfSplit ? (chunk + run * p.rotary_chunks) * kRun : chunk * kValues + run * kRun;
}

template <class T, class W>
KD_DEVICE void widen(float* values, W word) {
  if constexpr (kSame<W, u32>) {
    const Vec<float, 2> both = unpack2<T>(word);
    values[0] = both[0], values[1] = both[1];
  } else {
    values[0] = to_float(word);
  }
}

template <class T, class W>
KD_DEVICE W narrow(const float* values) {
  if constexpr (kSame<W, u32>) {
    return pack2<T>(values[0], values[1]);
  } else {
    return from_float<W>(values[0]);
  }
}

KD_DEVICE void turn(Run (&runs)[kRuns], const Rotation (&rotations)[kPairs]) {
  float values[kValues];
  KD_UNROLL
  for (int i = 0; i < kRuns * kWords; ++i)
    widen<Element>(values + i * kPerWord, runs[i / kWords][i % kWords]);

  KD_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    const int first = kHalfSplit ? pair : 2 * pair, second = first + (kHalfSplit ? kPairs : 1);
    const float x = values[first], y = values[second];
    const Rotation r = {rotations[pair].cos, kInverse ? -rotations[pair].sin : rotations[pair].sin};
    values[first] = fma(x, r.cos, -(y * r.sin));
    values[second] = fma(y, r.cos, x * r.sin);
  }

  KD_UNROLL
  for (int i = 0; i < kRuns * kWords; ++i)
    runs[i / kWords][i % kWords] = narrow<Element, Word>(values + i * kPerWord);
}

// `item` counts chunks fastest; then tokens and groups of heads, in the order of their memory; then batches.
KD_DEVICE void rotate(const Params& p, View<const Element> source, View<Element> target, int heads,
                      const Divisor& groups, int item) {
  const Divisor& inner = p.heads_inner ? groups : p.tokens;
  const Divisor& outer = p.heads_inner ? p.tokens : groups;
  const int row = p.chunks.divide(item), chunk = item - row * p.chunks.value;
  const int line = inner.divide(row), inner_index = row - line * inner.value;
  const int batch = outer.divide(line), outer_index = line - batch * outer.value;
  const int token = p.heads_inner ? outer_index : inner_index;
  const int group = p.heads_inner ? inner_index : outer_index;
  if (batch >= p.batches) return;

  Place at = {batch, token, group, groups.value, heads - group, {}};
  KD_UNROLL
  for (int run = 0; run < kRuns; ++run) at.columns[run] = column_of(p, chunk, run);

  Run runs[kHeads][kRuns] = {};
  for_each_run(source, at, p.hdim,
               [&](int i, int run, const Element* from) { runs[i][run] = load_streaming<Run>(from); });
  if (chunk < p.rotary_chunks) {
    Rotation rotations[kPairs];
    find_rotations(rotations, p, position_of(p, batch, token), chunk);
    KD_UNROLL
    for (int i = 0; i < kHeads; ++i) turn(runs[i], rotations);
  }
  for_each_run(target, at, p.hdim, [&](int i, int run, Element* to) { store_streaming(to, runs[i][run]); });
}

KD_KERNEL(rope) {
  allow_next_launch();
  await_previous_launch();
  if (block_x() < p.q_blocks) {
    rotate(p, {p.q, p.q_strides}, {p.q_out, p.q_out_strides}, p.q_heads, p.q_groups,
           block_x() * kThreads + thread_id());
  } else {
    rotate(p, {p.k, p.k_strides}, {p.k_out, p.k_out_strides}, p.k_heads, p.k_groups,
           (block_x() - p.q_blocks) * kThreads + thread_id());
  }
}

}  // namespace kd::rope
