// How each compiler spells a kernel. The architecture defines its vendor (KD_NVIDIA or KD_AMD), its
// generation (KD_SM, KD_CDNA or KD_RDNA), KD_WAVE_SIZE, and KD_HAS_<FEATURE> for each feature. The emulator
// adds KD_EMULATED.
#pragma once

#include "arch/declare.h"

#ifndef KD_EMULATED
#define KD_EMULATED 0
#endif
#ifndef KD_NVIDIA
#define KD_NVIDIA 0
#endif
#ifndef KD_HAS_ASYNC_COPY
#define KD_HAS_ASYNC_COPY 0
#endif
#ifndef KD_HAS_WGMMA
#define KD_HAS_WGMMA 0
#endif
#ifndef KD_HAS_MATRIX_FLUSHES_SUBNORMALS
#define KD_HAS_MATRIX_FLUSHES_SUBNORMALS 0
#endif

#if KD_EMULATED
// Comes with the emulator, which defines KD_DEVICE, KD_KERNEL, KD_UNROLL and KD_NO_UNROLL there.
#include <emu/runtime.h>

#else
#define KD_UNROLL _Pragma("unroll")
#define KD_NO_UNROLL _Pragma("unroll 1")

#if KD_NVIDIA
#define KD_DEVICE __device__ __forceinline__
#ifdef KD_CLUSTER
#define KD_CLUSTER_DIMS __cluster_dims__(KD_CLUSTER, 1, 1)
#else
#define KD_CLUSTER_DIMS
#endif
#define KD_KERNEL(name)                                                                              \
  KD_CHECK_PARAMS extern "C" __global__ void KD_CLUSTER_DIMS __launch_bounds__(kThreads, kMinBlocks) \
      name(const __grid_constant__ Params p)

#else
// Plain attributes, because a clang without ROCm has no HIP headers. A compute unit has four SIMDs.
#define KD_DEVICE __attribute__((device, always_inline)) inline
#define KD_KERNEL(name)                                                                         \
  KD_CHECK_PARAMS extern "C"                                                                    \
      __attribute__((global, amdgpu_flat_work_group_size(kThreads, kThreads),                   \
                     amdgpu_waves_per_eu((kThreads / KD_WAVE_SIZE * kMinBlocks + 3) / 4))) void \
      name(const Params p)
#endif
#endif
