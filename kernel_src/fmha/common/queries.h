// What every kernel that works on tiles of queries takes from its plan.
#pragma once

#include "arch/arch.h"

namespace kd::fmha {

KD_CONSTANT(kHeadQ, 128);           // The head size of Q and K.
KD_CONSTANT(kBlockM, 128);          // The query rows of a work item.
KD_CONSTANT(kNaturalUnits, false);  // See scores.h.
KD_CONSTANT(kDeviceScale, false);   // The scale is a tensor.
KD_TYPE(Scale, float);
constexpr int kDimQ = (kHeadQ + 31) / 32 * 32;  // As tiles have it.

}  // namespace kd::fmha
