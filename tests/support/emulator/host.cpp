// Serves launches over standard input and output; kernels.py is the other end. Kernels come in shared libraries.
//
// A block's threads are fibers, and each runs until its next barrier or shuffle. Each buffer gets an allocation of
// exactly its size, so that ASan sees any step outside it.
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "shim.h"

using Index = long long;
constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = 1 << 19;

Coordinates threadIdx, blockIdx, gridDim;
void* block_memory;
Argument* arguments;

static struct { char library[1024], entry[128]; Index blocks, shared_bytes, arguments, buffers; } launch;
// A pointer is `value` bytes into a buffer, or null if that is negative.
struct SentArgument { Kind kind; Index value, buffer, dtype; };
struct Buffer { Index address, nbytes; };

static Buffer* buffers;
static char** memory;  // of each buffer, with the alignment that it has on the device
static bool* unordered;  // whether each buffer has had floats added atomically, whose rounding depends on the order
static bool arguments_checked;

[[noreturn]] static void fail(const char* why) {
  fprintf(stderr, "%s\n", why);
  _Exit(1);
}

void expect_arguments(const Kind* kinds, int count) {
  if (arguments_checked) return;
  if (count != launch.arguments) fail("the launch has the wrong number of arguments");
  for (int at = 0; at < count; ++at) {
    if (kinds[at] != arguments[at].kind) fail("an argument's type is not its parameter's");
  }
  arguments_checked = true;
}

Index address_of(const void* pointer) {
  for (Index at = 0; at < launch.buffers; ++at) {
    Index offset = Index(pointer) - Index(memory[at]);
    if (0 <= offset && offset < buffers[at].nbytes) return buffers[at].address + offset;
  }
  fail("an address is in no buffer");
}

void allow_any_order(const void* pointer) {
  for (Index at = 0; at < launch.buffers; ++at) {
    Index offset = Index(pointer) - Index(memory[at]);
    if (0 <= offset && offset < buffers[at].nbytes) unordered[at] = true;
  }
}

float from_float16(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                              : ldexpf(fraction, -24);
  return bits >> 15 ? -size : size;
}

unsigned short to_float16(float value) {
  if (value != value) return 0x7fff;
  unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  float size = fabsf(value);
  if (size >= 65520) return sign | 0x7c00;
  int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(size, 10 - exponent))));
}

enum class Stop { END, BARRIER, SHUFFLE };

struct Fiber {
  ucontext_t context;
  void* jump[5];
  bool started;
  Stop stop;
};

static Fiber scheduler, fibers[THREADS];
static void (*thread_body)();
static unsigned offered[THREADS], exchanged[THREADS];

#if defined(__x86_64__) || !defined(__clang__)
// swapcontext makes a system call each time, so it only starts a fiber. These builtins switch after that.
__attribute__((noinline)) static void resume(Fiber& to) {
  if (to.started) __builtin_longjmp(to.jump, 1);
  setcontext(&to.context);
}
__attribute__((noinline)) static void switch_fiber(Fiber& from, Fiber& to) {
  from.started = true;
  if (!__builtin_setjmp(from.jump)) resume(to);
}
#else
static void switch_fiber(Fiber& from, Fiber& to) { swapcontext(&from.context, &to.context); }
#endif

static void stop_at(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  switch_fiber(fibers[threadIdx.x], scheduler);
}

void __syncthreads() { stop_at(Stop::BARRIER); }

unsigned exchange_word(unsigned word, int apart) {
  if (apart < 0 || apart >= int(WARP)) fail("a shuffle reaches outside its warp");
  offered[threadIdx.x] = word;
  stop_at(Stop::SHUFFLE);
  return exchanged[threadIdx.x ^ apart];
}

static void make_fibers() {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_size = STACK_BYTES;
    fiber.context.uc_stack.ss_sp = malloc(STACK_BYTES);
    makecontext(&fiber.context, [] { for (;;) { thread_body(); stop_at(Stop::END); } }, 0);
  }
}

// Runs one warp, and no other, until its threads reach a barrier or end. Returns how many are at a barrier.
static unsigned run_warp(unsigned first, bool backwards) {
  for (;;) {
    unsigned waiting = 0, shuffling = 0;
    for (unsigned lane = 0; lane < WARP; ++lane) {
      threadIdx.x = first + (backwards ? WARP - 1 - lane : lane);
      switch_fiber(scheduler, fibers[threadIdx.x]);
      waiting += fibers[threadIdx.x].stop == Stop::BARRIER;
      shuffling += fibers[threadIdx.x].stop == Stop::SHUFFLE;
    }
    if (!shuffling) return waiting;
    if (shuffling < WARP) fail("some threads of a warp skipped a shuffle");
    memcpy(exchanged + first, offered + first, WARP * sizeof(unsigned));
  }
}

static void run_grid(bool backwards) {
  gridDim.x = launch.blocks;
  block_memory = malloc(launch.shared_bytes);
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx.x = backwards ? gridDim.x - 1 - block : block;
    memset(block_memory, 0xff, launch.shared_bytes);  // NaN, to show a read before any write
    for (unsigned waiting = THREADS; waiting;) {
      waiting = 0;
      for (unsigned at = 0; at < THREADS; at += WARP) waiting += run_warp(backwards ? THREADS - WARP - at : at, backwards);
      if (waiting % THREADS) fail("some threads of a block skipped a barrier");
    }
  }
  free(block_memory);
}

template <class U>
static U* allocate(Index count) { return static_cast<U*>(malloc(count * sizeof(U))); }

template <class U>
static U* receive(U* into, Index count) {
  if (fread(into, sizeof(U), count, stdin) != size_t(count)) _Exit(0);
  return into;
}

static void run_on(char** copies, const SentArgument* sent, bool backwards) {
  memory = copies;
  for (Index at = 0; at < launch.arguments; ++at) {
    auto [kind, value, buffer, dtype] = sent[at];
    arguments[at] = {kind, {buffer < 0 ? value : Index(memory[buffer]) + value, dtype}};
  }
  run_grid(backwards);
}

static void serve_launch() {
  receive(&launch, 1);
  SentArgument* sent = receive(allocate<SentArgument>(launch.arguments), launch.arguments);
  buffers = receive(allocate<Buffer>(launch.buffers), launch.buffers);
  arguments = allocate<Argument>(launch.arguments);
  memset(unordered = allocate<bool>(launch.buffers), 0, launch.buffers);
  char **forwards = allocate<char*>(launch.buffers), **backwards = allocate<char*>(launch.buffers);
  for (Index at = 0; at < launch.buffers; ++at) {
    Index skip = buffers[at].address % 16, nbytes = buffers[at].nbytes;
    forwards[at] = receive(allocate<char>(skip + nbytes) + skip, nbytes);
    memcpy(backwards[at] = allocate<char>(skip + nbytes) + skip, forwards[at], nbytes);
  }

  void* library = dlopen(launch.library, RTLD_NOW);
  if (!library || !(thread_body = reinterpret_cast<void (*)()>(dlsym(library, launch.entry)))) fail(dlerror());
  arguments_checked = false;
  run_on(forwards, sent, false);
  run_on(backwards, sent, true);

  for (Index at = 0; at < launch.buffers; ++at) {
    Index skip = buffers[at].address % 16, nbytes = buffers[at].nbytes;
    if (!unordered[at] && memcmp(forwards[at], backwards[at], nbytes))
      fail("a race: the result depends on the threads' order");
    fwrite(forwards[at], 1, nbytes, stdout);
    free(forwards[at] - skip), free(backwards[at] - skip);
  }
  free(sent), free(buffers), free(unordered), free(arguments), free(forwards), free(backwards);
  fputc('.', stdout), fflush(stdout);
}

int main() {
  make_fibers();
  for (;;) serve_launch();
}
