// How kernels are launched. Each has one-dimensional blocks of THREADS threads, and takes only
// tensors, pointers and Index as parameters.
#pragma once

#include "hardware.cuh"

using Index = long long;

constexpr int WARP = 32;

// Asking for only three resident blocks leaves the kernels the registers that they need.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 3)

// Shares the numbers below `count` among the threads of the whole grid.
#define FOR_EACH_IN_GRID(i, count) \
  for (Index i = Index(blockIdx.x) * THREADS + threadIdx.x; i < (count); i += Index(gridDim.x) * THREADS)

template <class To, class From>
__device__ inline To bitcast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class U>
__device__ inline U lesser(U a, U b) {
  return b < a ? b : a;
}

template <class U>
__device__ inline U greater(U a, U b) {
  return b > a ? b : a;
}
