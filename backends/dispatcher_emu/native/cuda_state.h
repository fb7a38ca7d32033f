// What a launch of CUDA source adds to the machine. All zero at the start.
#pragma once

#include <stdint.h>

namespace emu {

constexpr int kMaxVariables = 64;

struct SharedVariable {
  const void* key;
  const char* name;
  int offset, bytes;
};

// The first call with a 32-bit mask by a lane beyond the 32nd.
struct NarrowMask {
  bool is_meant;
  int site, thread;
  int32_t block[3];
};

struct CudaState {
  NarrowMask narrow_mask;
  int variable_count, static_bytes, dynamic_bytes;
  SharedVariable variables[kMaxVariables];
};

}  // namespace emu
