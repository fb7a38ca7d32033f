// What rope.cpp takes.
#pragma once

#include "rope/angles.h"

namespace kd::rope {

KD_TYPE(Element, bf16);
KD_TYPE(Word, u32);             // One element, or two 16-bit ones.
KD_CONSTANT(kHalfSplit, true);  // Else the members of a pair are neighbours.
KD_CONSTANT(kInverse, false);
KD_CONSTANT(kRun, 8);    // The elements of one access. 1 serves any strides.
KD_CONSTANT(kRuns, 2);   // The accesses of a chunk.
KD_CONSTANT(kHeads, 2);  // Of one thread.

// The strides of Q and K are by batch, token, head and column. A group is the heads of one thread.
struct Params : Angles {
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
};

}  // namespace kd::rope
