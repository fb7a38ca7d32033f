// CUDA's qualifiers and macros. A `__global__` function becomes one that the real kernel calls.
#pragma once

#include "arch/arch.h"

// NVRTC has most of CUDA built in, and that is left as it is.
#if KD_NVIDIA && !KD_EMULATED
#define KD_NVRTC 1
#undef __global__
#undef __launch_bounds__
#undef __grid_constant__

#else
#define KD_NVRTC 0
#define __CUDACC_RTC__ 1
#define __align__(bytes) __attribute__((aligned(bytes)))

#if KD_EMULATED
#define __host__
#define __device__
#define __constant__
#define __noinline__
#define __forceinline__ inline
// The emulator rewrites each declaration that it can read.
#define __shared__ _Pragma("GCC error \"write this declaration out, as in: __shared__ float tile[32];\"")
#else
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __constant__ __attribute__((constant))
#define __forceinline__ __attribute__((always_inline)) inline
#define __shared__ __attribute__((shared))
#endif

#if KD_NVIDIA
#define __CUDACC__ 1
#define __CUDA_ARCH__ (KD_SM * 10)
#else
#undef __HIPCC__
#undef __HIP_DEVICE_COMPILE__
#undef __HIP_PLATFORM_AMD__
#define __HIPCC__ 1
#define __HIP_DEVICE_COMPILE__ 1
#define __HIP_PLATFORM_AMD__ 1
#endif
#endif

#define __global__ KD_DEVICE
// The real kernel is bound to the very number of threads that it is launched with.
#define __launch_bounds__(...)
#define __grid_constant__
