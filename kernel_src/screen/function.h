// An example for editors. The file that takes its place is generated from the traced Python function.
#include "screen/row.h"

namespace kd::screen {

struct Params : Output {};

// The row's `distance` if the function has a result for each element, and else its one result.
KD_DEVICE float evaluate(const Params& p, const Row& row) { return 0.f; }

}  // namespace kd::screen
