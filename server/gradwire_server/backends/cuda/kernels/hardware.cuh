// The few things that only a GPU compiler can build. All else in these kernels is plain C++17.
#pragma once

#ifdef __CUDACC__

#define NOINLINE __noinline__

template <class U>
__device__ inline U* shared_memory() {
  extern __shared__ __align__(16) unsigned char memory[];
  return reinterpret_cast<U*>(memory);
}

__device__ inline long long address_of(const void* pointer) { return reinterpret_cast<long long>(pointer); }

// The word of the thread whose number differs from ours in the bits of `apart`. The whole warp must call it.
__device__ inline unsigned exchange_word(unsigned word, int apart) { return __shfl_xor_sync(0xffffffffu, word, apart); }

__device__ inline float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#endif
