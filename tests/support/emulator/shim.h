// What kernels/hardware.cuh and the GPU compiler provide, for a host compiler.
// A block's threads are fibers, and each runs until its next barrier.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __launch_bounds__(...)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static void* block_memory;

template <class U>
U* shared_memory() { return static_cast<U*>(block_memory); }

inline float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
inline unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }

inline float from_float16(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                              : ldexpf(fraction, -24);
  return bits >> 15 ? -size : size;
}

inline unsigned short to_float16(float value) {
  if (value != value) return 0x7fff;
  unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  float size = fabsf(value);
  if (size >= 65520) return sign | 0x7c00;
  int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(size, 10 - exponent))));
}

[[noreturn]] inline void fail(const char* why) {
  fprintf(stderr, "%s\n", why);
  _Exit(1);
}

struct Fiber {
  ucontext_t context;
  void* jump[5];
  bool started, at_barrier;
};

static Fiber scheduler, fibers[THREADS];
static void (*thread_body)();

#if defined(__x86_64__) || !defined(__clang__)
// swapcontext makes a system call each time, so it only starts a fiber. These builtins switch after that.
__attribute__((noinline, no_sanitize_address)) static void resume(Fiber& to) {
  if (to.started) __builtin_longjmp(to.jump, 1);
  setcontext(&to.context);
}
__attribute__((noinline, no_sanitize_address)) static void switch_fiber(Fiber& from, Fiber& to) {
  from.started = true;
  if (!__builtin_setjmp(from.jump)) resume(to);
}
#else
static void switch_fiber(Fiber& from, Fiber& to) { swapcontext(&from.context, &to.context); }
#endif

static void yield_fiber(bool at_barrier) {
  fibers[threadIdx.x].at_barrier = at_barrier;
  switch_fiber(fibers[threadIdx.x], scheduler);
}

inline void __syncthreads() { yield_fiber(true); }

static void make_fibers() {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_size = 1 << 17;
    fiber.context.uc_stack.ss_sp = malloc(1 << 17);
    makecontext(&fiber.context, [] { for (;;) { thread_body(); yield_fiber(false); } }, 0);
  }
}

static void run_grid(unsigned blocks, size_t shared_bytes, bool backwards) {
  gridDim.x = blocks;
  block_memory = malloc(shared_bytes);
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    memset(block_memory, 0xff, shared_bytes);  // NaN, to show a read before any write
    for (int waiting = THREADS; waiting;) {
      waiting = 0;
      for (unsigned thread = 0; thread < THREADS; ++thread) {
        threadIdx.x = backwards ? THREADS - 1 - thread : thread;
        switch_fiber(scheduler, fibers[threadIdx.x]);
        waiting += fibers[threadIdx.x].at_barrier;
      }
      if (waiting % THREADS) fail("some threads of a block skipped a barrier");
    }
  }
  free(block_memory);
}
