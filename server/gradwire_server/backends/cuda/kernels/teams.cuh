// How threads share reductions. geometry.py chooses the sizes.
//
// A reduction has a number of steps at each of a number of positions. A team of threads takes a position, and its
// members take the steps in turn. A block holds `width` teams. Where positions are too few to fill the GPU, the
// steps are also dealt out to several blocks, called segments.
//
// Neighbouring threads must read neighbouring memory. So along rows, where the steps are neighbours, a team's members
// sit side by side. Down columns, the teams do.
#pragma once

#include "grid.cuh"

template <class Value>
__device__ inline Value exchange(Value value, int apart) {
  unsigned words[(sizeof(Value) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (unsigned& word : words) word = exchange_word(word, apart);
  memcpy(&value, words, sizeof value);
  return value;
}

struct Team {
  int size, width;
  int member, spacing;  // this thread's number in its team, and how many threads lie from one member to the next
  int seat;             // the team's number in its block
  unsigned segments, segment, tile;  // the blocks of one tile hold the same positions
  Index position;
  bool active;  // a team past the last position has no steps, but stays for the barriers

  __device__ Team(bool along_rows, Index positions, Index size_, Index segments_)
      : size(int(size_)), width(THREADS / size), segments(unsigned(segments_)) {
    member = along_rows ? threadIdx.x % size : threadIdx.x / width;
    seat = along_rows ? threadIdx.x / size : threadIdx.x % width;
    spacing = along_rows ? 1 : width;
    segment = blockIdx.x % segments;
    tile = blockIdx.x / segments;
    position = Index(tile) * width + seat;
    active = position < positions;
  }

  __device__ Index first_step() const { return Index(segment) * size + member; }
  __device__ Index stride() const { return Index(segments) * size; }
  __device__ bool leads() const { return active && member == 0; }

  // Merges the members' values, in a fixed order, and gives each the result. The whole block must call it.
  template <class Value, class Merge>
  __device__ Value merged(Value value, Merge merge) const {
    int span = size * spacing, apart = spacing;
    for (; apart < span && apart < WARP; apart *= 2) value = merge(value, exchange(value, apart));
    if (apart == span) return value;

    // Each warp has now merged its share. The shares meet in shared memory.
    Value* mine = shared_memory<Value>() + threadIdx.x;
    *mine = value;
    __syncthreads();
    const Value* leader = mine - member * spacing;
    value = *leader;
    for (int other = apart; other < span; other += apart) value = merge(value, leader[other]);
    __syncthreads();  // the next merge reuses the memory
    return value;
  }

  // Whether every other segment of this tile has come here already, and so has written all that it will.
  // The whole block must call it. The last to come leaves the count at zero, for the next launch.
  __device__ bool arrives_last(unsigned* arrivals) const {
    bool* last = shared_memory<bool>();
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) *last = atomicInc(arrivals + tile, segments - 1) == segments - 1;
    __syncthreads();
    bool result = *last;
    __threadfence();
    __syncthreads();
    return result;
  }
};
