// guard.h, where merge.cpp does not run it.
#include "fmha/forward/guard.h"

namespace kd::fmha {

KD_SHARED_BYTES(sizeof(int) * kThreads / kWaveSize);

using Params = Guarded;

KD_KERNEL(attention_guard) {
  allow_next_launch();
  guard(p);
}

}  // namespace kd::fmha
