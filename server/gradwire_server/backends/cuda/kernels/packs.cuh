// Neighbouring elements that one thread moves with a single vector load or store.
#pragma once

#include "grid.cuh"

// The first `count` lanes, of which there is at least one. Unrolling keeps each lane in a register.
#define FOR_EACH_LANE(lane, LANES, count) \
  _Pragma("unroll") for (int lane = 0; lane < (LANES); ++lane) if (lane == 0 || lane < (count))

template <class U, int LANES>
struct alignas(sizeof(U) * LANES) Pack {
  U lanes[LANES];
};

// A vector access must be whole and aligned. The end of a row, or a row that starts elsewhere, goes lane by lane.
__device__ inline bool is_vector(const void* at, int count, int lanes, int nbytes) {
  return count == lanes && (reinterpret_cast<unsigned long long>(at) & (nbytes - 1)) == 0;
}

template <int LANES, class U>
__device__ inline Pack<U, LANES> load_pack(const U* at, int count) {
  if (is_vector(at, count, LANES, sizeof(U) * LANES)) return *reinterpret_cast<const Pack<U, LANES>*>(at);
  Pack<U, LANES> pack = {};
  FOR_EACH_LANE(lane, LANES, count) pack.lanes[lane] = at[lane];
  return pack;
}

template <int LANES, class U>
__device__ inline void store_pack(U* at, int count, Pack<U, LANES> pack) {
  if (is_vector(at, count, LANES, sizeof(U) * LANES)) {
    *reinterpret_cast<Pack<U, LANES>*>(at) = pack;
  } else {
    FOR_EACH_LANE(lane, LANES, count) at[lane] = pack.lanes[lane];
  }
}
