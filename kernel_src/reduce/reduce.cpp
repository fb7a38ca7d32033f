// Applies a traced Python function to every row.
//
// `row_function` is generated from it. It calls `Row::reduce` once for each stage, which is a set of
// reductions that need only earlier stages, and then Row's `write_` methods.
#include "reduce/row.h"

namespace rows {

KD_KERNEL(reduce_rows) {
  Row row(p);
  row_function(p, row);
}

}  // namespace rows
