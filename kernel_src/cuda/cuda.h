// CUDA C++ over arch/, for every target: what docs/cuda-source.md lists. Define KD_BLOCK_X, KD_BLOCK_Y and
// KD_BLOCK_Z first. `__global__` changes its meaning here, so the KD_KERNEL comes before this file.
#pragma once

#include "cuda/keywords.h"
#include "cuda/vectors.h"
#include "cuda/math.h"
#include "cuda/intrinsics.h"
#include "cuda/library.h"
#include "cuda/half.h"
#include "cuda/atomics.h"
#include "cuda/threads.h"
#include "cuda/groups.h"
