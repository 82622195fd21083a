// What the kernels of rows and of pairs are written over. The whole block must call each of these.
#pragma once

#include "teams.cuh"

template <class U>
__device__ inline U* shared_at(int offset) {
  return reinterpret_cast<U*>(shared_memory<char>() + offset);
}

// Merges the values of each group of LANES neighbouring threads, and gives each of them the result.
template <int LANES, class U, class Merge>
__device__ inline U across(U value, Merge merge) {
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) value = merge(value, exchange(value, apart));
  return value;
}

// The value as one thread of the group has it.
template <int LANES, class U>
__device__ inline U from_lane(U value, int lane) {
  return exchange(value, (threadIdx.x % LANES) ^ lane);
}

// Merges a value with one from each warp. Those lie a warp's width apart.
template <class U, class Merge>
__device__ inline U merged_warps(U value, const U* of_warps, Merge merge) {
  U merged = of_warps[0];
#pragma unroll
  for (int other = WARP; other < THREADS; other += WARP) merged = merge(merged, of_warps[other]);
  return merge(value, merged);
}

// Merges the values of the block's threads whose numbers are equal modulo WIDTH. It overwrites the shared memory.
// A kernel may have a hundred totals, and would be slow to compile with a copy for each.
template <int WIDTH, class U, class Merge>
__device__ NOINLINE U merged_in_block(U value, Merge merge) {
  return Team(false, WIDTH, THREADS / WIDTH, 1).merged(value, merge);
}

// Visits WIDTH elements of each of the first `rows` rows, with neighbouring threads on neighbouring elements. The rows
// are STRIDE apart in global memory, and PITCH apart in the tile.
template <int ROWS, int WIDTH, int STRIDE, int PITCH, class Visit>
__device__ inline void for_each_in_rows(int rows, Visit visit) {
#pragma unroll
  for (unsigned first = 0; first < ROWS * WIDTH; first += THREADS) {
    const int element = first + threadIdx.x, row = unsigned(element) / WIDTH;  // by a constant, so it multiplies
    if (element < rows * WIDTH) visit(element + row * (PITCH - WIDTH), element + row * (STRIDE - WIDTH));
  }
}

template <int ROWS, int WIDTH, int STRIDE, int PITCH, class U>
__device__ inline void load_rows(U* tile, const U* __restrict__ array, int rows) {
  for_each_in_rows<ROWS, WIDTH, STRIDE, PITCH>(rows, [&](int in_tile, int in_array) { tile[in_tile] = array[in_array]; });
}

template <int ROWS, int WIDTH, int STRIDE, int PITCH, class U>
__device__ inline void store_rows(const U* tile, U* __restrict__ array, int rows) {
  for_each_in_rows<ROWS, WIDTH, STRIDE, PITCH>(rows, [&](int in_tile, int in_array) { array[in_array] = tile[in_tile]; });
}
