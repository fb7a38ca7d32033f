#pragma once
#include <cuda_runtime.h>
#include <chrono>
#include <iostream>
#include <string>

#include "types.h"

#define HD __host__ __device__ __forceinline__
#define CUDA_CHECK(call)                                                         \
  do {                                                                           \
    cudaError_t status = (call);                                                 \
    if (status != cudaSuccess) std::cerr << cudaGetErrorString(status) << "}\n"; \
  } while (0)

HD real square(real x) { return x * x; }
HD float2 operator+(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }
inline std::ostream& operator<<(std::ostream& os, float2 v) { return os << v.x << '{' << v.y; }

class Timer {
 public:
  Timer() : start(std::chrono::steady_clock::now()) {}

 private:
  std::chrono::steady_clock::time_point start;
};
