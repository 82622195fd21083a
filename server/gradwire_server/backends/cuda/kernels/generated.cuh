// What the kernels of render/ are written over.
#pragma once

#include "counter.cuh"
#include "lanes.cuh"
#include "maths.cuh"
#include "packs.cuh"
#include "teams.cuh"

// With no count of resident blocks, a long kernel gets as many registers as it needs.
#define GENERATED extern "C" __global__ void __launch_bounds__(THREADS)
// A kernel with many registers says how many of its blocks must fit. Otherwise the compiler spills to fit one more.
#define RESIDENT(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks)

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// x as an i32 or an i64, or the least of those if it is out of range, where C++ leaves the plain cast undefined.
template <class Signed, class Float>
__device__ inline Signed truncated(Float x) {
  constexpr u64 END = u64(1) << (8 * sizeof(Signed) - 1);
  return fabs(x) < Float(END) ? Signed(x) : Signed(END);
}

template <class Float>
__device__ inline u64 truncated_unsigned(Float x) {
  return x > 0 && x < Float(0x1p64) ? u64(x) : u64(truncated<i64>(x));
}

// The hash that random draws come from, as `threefry` in the graph's ops/randomness.py has it.
__device__ inline u64 threefry(u32 key0, u32 key1, u32 high, u32 low) {
  const u32 key2 = key0 ^ key1 ^ 0x1BD11BDAu;
  const auto mix = [&](int rotation) { high += low, low = (low << rotation | low >> (32 - rotation)) ^ high; };
  high += key0, low += key1;
  mix(13), mix(15), mix(26), mix(6), high += key1, low += key2 + 1;
  mix(17), mix(29), mix(16), mix(24), high += key2, low += key0 + 2;
  mix(13), mix(15), mix(26), mix(6), high += key0, low += key1 + 3;
  mix(17), mix(29), mix(16), mix(24), high += key1, low += key2 + 4;
  mix(13), mix(15), mix(26), mix(6), high += key2, low += key0 + 5;
  return u64(high) << 32 | low;
}

// For scatters, where any two threads may meet in one element.
template <class U>
__device__ inline void add_atomically(U* element, U value) { atomicAdd(element, value); }

// The hardware flushes subnormal float32 terms and totals to zero. A term of 2⁻¹⁰¹ or more would swamp such a total, and
// cannot cancel down to one. A smaller term is added here and swapped in, unless it changes nothing, as 0 does.
__device__ inline void add_atomically(float* total, float value) {
  if (!(fabs(value) < 0x1p-101f)) {
    atomicAdd(total, value);
    return;
  }
  for (u32 found = 0;;) {
    const u32 guess = found, sum = __float_as_uint(__uint_as_float(guess) + value);
    if (sum == guess || (found = atomicCAS(reinterpret_cast<u32*>(total), guess, sum)) == guess) return;
  }
}

__device__ inline void add_atomically(i32* total, i32 value) { atomicAdd(reinterpret_cast<u32*>(total), u32(value)); }
__device__ inline void add_atomically(i64* total, i64 value) { atomicAdd(reinterpret_cast<u64*>(total), u64(value)); }

template <class U>
__device__ inline void raise_atomically(U* element, U value) { atomicMax(element, value); }

// The ways to reduce. Integers take the place of `Wide` with an unsigned type, which wraps around.
template <class Wide>
struct Add {
  template <class U>
  __device__ U operator()(U a, U b) const { return U(Wide(a) + Wide(b)); }
};

template <class Wide>
struct Multiply {
  template <class U>
  __device__ U operator()(U a, U b) const { return U(Wide(a) * Wide(b)); }
};

struct Maximum {
  template <class U>
  __device__ U operator()(U a, U b) const { return a > b || a != a ? a : b; }
};

struct Minimum {
  template <class U>
  __device__ U operator()(U a, U b) const { return a < b || a != a ? a : b; }
};

// A thread's share of one reduction, at LANES neighbouring positions.
//
// It takes its steps in short runs, and combines the runs. With the tree across threads and segments above that, no
// float32 sum grows so long that its terms are lost in it.
template <class U, class Combine, int LANES>
struct Total {
  U identity, run[LANES], lanes[LANES];

  __device__ explicit Total(U identity_) : identity(identity_) {
    FOR_EACH_LANE(lane, LANES, LANES) run[lane] = lanes[lane] = identity;
  }

  __device__ void take(int lane, U value) { run[lane] = Combine()(run[lane], value); }

  __device__ void end_run() {
    FOR_EACH_LANE(lane, LANES, LANES) {
      lanes[lane] = Combine()(lanes[lane], run[lane]);
      run[lane] = identity;
    }
  }

  __device__ void merge(const Team& team) {
    FOR_EACH_LANE(lane, LANES, LANES) lanes[lane] = team.merged(lanes[lane], Combine());
  }

  // Leaves this segment's result for the last to arrive. `number` tells the kernel's reductions apart.
  __device__ void leave(const Team& team, u64* partials, int number) const {
    if (team.member != 0) return;
    FOR_EACH_LANE(lane, LANES, LANES) *partial(team, partials, number, team.segment, lane) = lanes[lane];
  }

  __device__ void gather(const Team& team, u64* partials, int number) {
    FOR_EACH_LANE(lane, LANES, LANES) lanes[lane] = identity;
    for (unsigned segment = team.member; segment < team.segments; segment += team.size) {
      FOR_EACH_LANE(lane, LANES, LANES) take(lane, *partial(team, partials, number, segment, lane));
    }
    end_run();
    merge(team);
  }

 private:
  // Volatile, because another block writes it, and a multiprocessor's own cache would not show that.
  __device__ static volatile U* partial(const Team& team, u64* partials, int number, unsigned segment, int lane) {
    Index block = (Index(number) * gridDim.x + team.tile * team.segments + segment) * team.width;
    return reinterpret_cast<volatile U*>(partials + (block + team.seat) * LANES + lane);
  }
};
