// What rope.cpp takes.
#pragma once

#include "arch/arch.h"

namespace kd::rope {

KD_TYPE(Element, bf16);
KD_TYPE(Word, u32);             // One element, or two 16-bit ones.
KD_CONSTANT(kHalfSplit, true);  // Else the members of a pair are neighbours.
KD_CONSTANT(kInverse, false);
KD_CONSTANT(kRun, 8);    // The elements of one access. 1 serves any strides.
KD_CONSTANT(kRuns, 2);   // The accesses of a chunk.
KD_CONSTANT(kHeads, 2);  // Of one thread.
KD_CONSTANT(kFromTables, false);
KD_TYPE(Table, float);
KD_CONSTANT(kFromFrequencies, false);
KD_TYPE(Frequency, float);

// The strides of Q and K are by batch, token, head and column. A group is the heads of one thread.
struct Params {
  const Element* q;
  i64 q_strides[4];
  Element* q_out;
  i64 q_out_strides[4];
  int q_heads;
  Divisor q_groups;
  const Element* k;
  i64 k_strides[4];
  Element* k_out;
  i64 k_out_strides[4];
  int k_heads;
  Divisor k_groups;

  Divisor chunks, tokens;
  int rotary_chunks, hdim, batches, q_blocks;
  int heads_inner;  // Heads lie closer together in memory than tokens do.

  int wide_positions;     // They have 64 bits.
  const void* positions;  // If null, they count up from `first_token`.
  i64 positions_strides[2], first_token;
  f64 pair_ratio, chunk_ratio;  // From a frequency to the next pair's, and to the next chunk's.
  const Frequency* inv_freq;
  i64 inv_freq_stride;
  const Table *cos, *sin;
  i64 cos_strides[2], sin_strides[2], table_rows;
};

}  // namespace kd::rope
