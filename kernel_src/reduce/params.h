// What reduce.cpp takes, apart from the inputs, outputs and scalars of the function: function.h adds those.
#pragma once

#include "arch/arch.h"

namespace rows {

using namespace kd;

KD_TYPE(Element, bf16);
KD_CONSTANT(kOperands, 1);  // The inputs that vary along the row.
KD_CONSTANT(kTensors, 1);   // The first so many also differ between rows.
KD_CONSTANT(kMixed, 0);     // The last so many are vectors of other types than Element.
KD_CONSTANT(kStages, 1);
KD_CONSTANT(kReductions, 1);
KD_CONSTANT(kOutputs, 1);
KD_CONSTANT(kPerElement, 1);  // The first so many vary along the row. The others have one value for each.
// Where the tensors wait between the stages. With neither, each stage reads them.
KD_CONSTANT(kInRegisters, true);
KD_CONSTANT(kInShared, false);
KD_CONSTANT(kAligned, true);       // All rows consist of whole, aligned packets.
KD_CONSTANT(kCluster, 1);          // Above 1, this many blocks hold a row, and are a cluster.
KD_CONSTANT(kPackets, 4);          // How many a thread keeps in registers, of each tensor.
KD_CONSTANT(kBatch, 4);            // Packets that a thread fetches before it uses any.
KD_CONSTANT(kExchangeBytes, 128);  // Shared memory that comes before the waiting packets.
KD_CONSTANT(kAxes, 3);             // Those that count the rows.

// row.h has the terms.
struct Problem {
  float* partials;  // [row][reduction][slice], where each stage is a launch.
  i64 strides[(kOperands + kOutputs) * (kAxes + 1)];  // Of operands, then outputs; the row's own last.
  Divisor inner_rows, middle_rows, slices;
  int rows, length, slice_packets, lanes_log2, stage, partial_slices;
};

}  // namespace rows
