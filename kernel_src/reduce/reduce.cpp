// Applies a traced Python function to every row.
//
// `row_function` is generated from it. It calls `Row::reduce` once for each stage, which is a set of
// reductions that need only earlier stages, and then `Row::write_elements` or `Row::write_value`.
//
// Constants:
//   Element
//   kOperands, kTensors      the inputs that vary along the row; the first kTensors also differ between rows
//   kMixed                   the last kMixed of them are vectors of other types than Element
//   kStages, kReductions
//   kPerElement              whether the result varies along the row
//   kInRegisters, kInShared  where those tensors wait between the stages; with neither, each stage reads them
//   kAligned                 all rows consist of whole, aligned packets
//   kCluster                 above 1, this many blocks hold a row, and are a cluster
//   kPackets                 how many a thread keeps in registers, of each tensor
//   kBatch                   packets that a thread fetches before it uses any
//   kExchangeBytes           shared memory that comes before the waiting packets
//   kAxes                    axes that count the rows
#include "reduce/function.h"
#include "reduce/row.h"

KD_KERNEL(reduce_rows) {
  rows::Row row(p);
  row_function(p, row);
}
