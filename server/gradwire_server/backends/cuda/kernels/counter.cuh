// Walks a nest of loops with a fixed stride, as an odometer does. A GPU has no instruction that divides integers, so
// the start and the stride are taken apart once, and each step only adds.
#pragma once

#include "grid.cuh"

__device__ inline Index grid_threads() { return Index(gridDim.x) * THREADS; }

template <int LOOPS>
struct Counter {
  Index extents[LOOPS], digits[LOOPS], steps[LOOPS];  // outermost first

  __device__ Counter(const Index (&extents_)[LOOPS], Index first, Index stride) {
#pragma unroll
    for (int loop = LOOPS - 1; loop > 0; --loop) {
      const Index extent = extents[loop] = extents_[loop];
      digits[loop] = first % extent, first /= extent;
      steps[loop] = stride % extent, stride /= extent;
    }
    extents[0] = extents_[0], digits[0] = first, steps[0] = stride;
  }

  __device__ bool is_inside() const { return digits[0] < extents[0]; }

  __device__ void advance() {
    bool carry = false;
#pragma unroll
    for (int loop = LOOPS - 1; loop > 0; --loop) {
      digits[loop] += steps[loop] + carry;
      carry = digits[loop] >= extents[loop];
      if (carry) digits[loop] -= extents[loop];
    }
    digits[0] += steps[0] + carry;
  }
};
