// What hopper.cpp takes, and its shared memory.
#pragma once

#include "fmha/backward/work.h"
#include "tile/warpgroup.h"

namespace kd::fmha {

KD_CONSTANT(kStages, 2);       // The buffers for each of Q and dO.
KD_CONSTANT(kWidth, 128);      // Of all tiles: the head sizes, padded.
KD_CONSTANT(kStagedDq, true);  // dQ leaves through shared memory, by TMA. Else from the registers.

struct Params : BackwardProblem {
  TensorMap q_map, k_map, v_map, dout_map, statistics_map;
  i32* item_counter;
  int items;
};

constexpr int kConsumerWaves = 8, kWriterWaves = kStagedDq || kDeterministic ? 2 : 0;

// Each of the two consumers has 64 keys of its own, unless their dK and dV would not fit its registers.
constexpr bool kSharedKeys = kBlockN == 64;
// A dQ too small to halve is each consumer's in turn.
constexpr bool kDqInTurn = kBlockM == 64 && kWidth == 64;
constexpr int kDqWaves = kDqInTurn ? kConsumerWaves / 2 : kConsumerWaves;
// Then they share its buffer. compute-sanitizer sees their order only if each lane announces its part.
constexpr bool kHandsOverDq = kDqInTurn && kStagedDq;

using QueryTile = SharedTile<Element, kBlockM, kWidth, Swizzled<>>;
using KeyTile = SharedTile<Element, kBlockN, kWidth, Swizzled<>>;
using ScoreTile = SharedTile<Element, kBlockN, kBlockM, Swizzled<>>;

struct Job {
  KeyWork keys;
  int exists;
};

struct Shared {
  KeyTile k, v;
  QueryTile q[kStages], dout[kStages];
  ScoreTile scores[2][1 + kSharedKeys];  // dS, and then P.
  alignas(128) float dq[kStagedDq ? kBlockM * kDimQ : 1];
  alignas(128) Statistics statistics[kStages];
  Job job;
  Ring<1, kConsumerWaves + kWriterWaves + 1, 1, true> job_ring;
  Ring<1, kConsumerWaves, 2> key_ring;
  Ring<kStages, kConsumerWaves, 3> query_ring;
  Ring<2, kDqWaves, kConsumerWaves> score_ring;
  Ring<2, 1, kHandsOverDq ? kDqWaves * kWaveSize : kDqWaves> dq_ring;  // A stage for each writer.
};
KD_SHARED_BYTES(sizeof(Shared));

// By a wave: the block's job number `n`, if it has that many. The wave must release it.
KD_DEVICE bool take_job(Shared& shared, u32 n, KeyWork& keys) {
  shared.job_ring.await_full(n);
  auto words = bit_cast<Vec<int, 8>>(shared.job);
  KD_UNROLL
  for (int i = 0; i < 8; ++i) words[i] = uniform(words[i]);
  keys = bit_cast<Job>(words).keys;
  return bit_cast<Job>(words).exists;
}

}  // namespace kd::fmha
