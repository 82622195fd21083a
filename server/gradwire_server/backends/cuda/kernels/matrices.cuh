// A block's share of a stack of small matrices, held in shared memory.
#pragma once

#include "tensor.cuh"

struct Matrices {
  T* elements;
  int count, rows, columns;
  Index first;  // where these matrices start in the whole stack

  // An odd row step puts the elements of a column in different banks.
  __device__ int row_step() const { return columns | 1; }
  __device__ T& operator()(int item, int i, int j) const { return elements[(item * rows + i) * row_step() + j]; }

  // Shares the elements among the block's threads, in the order of global memory.
  template <class Body>
  __device__ void for_each(Body body) const {
    for (int element = threadIdx.x; element < count * rows * columns; element += THREADS) {
      body(element / columns / rows, element / columns % rows, element % columns);
    }
  }

  __device__ Index in_stack(int item, int i, int j) const { return ((first + item) * rows + i) * columns + j; }

  // An absent tensor reads as zero.
  __device__ void load(Tensor stack) const {
    for_each([&](int item, int i, int j) { (*this)(item, i, j) = stack.data ? stack[in_stack(item, i, j)] : T(0); });
  }
};

// Hands out the block's shared memory. The planner sizes it from the same list of shapes.
struct Block {
  Index first;
  int count;
  T* unused;

  __device__ Block(Index total, Index per_block)
      : first(blockIdx.x * per_block), count(int(lesser(per_block, total - first))), unused(shared_memory<T>()) {}

  __device__ Matrices take(int rows, int columns) {
    Matrices matrices{unused, count, rows, columns, first};
    unused += count * rows * matrices.row_step();
    return matrices;
  }

  // Shares the pairs (item, line), for `lines` lines of each matrix, among the block's threads.
  template <class Body>
  __device__ void for_each_line(int lines, Body body) const {
    for (int at = threadIdx.x; at < count * lines; at += THREADS) body(at / lines, at % lines);
  }
};
