// Ways to walk over a stack of row-major matrices, in which neighbouring threads touch neighbouring memory.
//
// A block takes one tile of TILE places at a time. A tile's sides are powers of two, so a thread finds its places by
// shifts, and only the tile's corner needs a division. Small matrices share a tile.
#pragma once

#include "numbers.cuh"
#include "teams.cuh"

constexpr int TILE = TILE_ELEMENTS, TILE_BITS = 10;
static_assert(TILE == 1 << TILE_BITS);

// The least power of two that reaches a length, up to `most`.
__device__ inline int bits_for(Index length, int most) {
  int bits = 0;
  while (bits < most && Index(1) << bits < length) ++bits;
  return bits;
}

struct Tiles {
  Index count, rows, columns;
  int row_bits, column_bits;
  unsigned down, across, total;

  struct Corner {
    Index item, row, column;
  };

  // A tile is as wide as it can be, while it spans 2^least_row_bits rows.
  __device__ Tiles(Index count, Index rows, Index columns, int least_row_bits)
      : count(count), rows(rows), columns(columns) {
    column_bits = bits_for(columns, TILE_BITS - bits_for(rows, least_row_bits));
    row_bits = bits_for(rows, TILE_BITS - column_bits);
    down = unsigned((rows - 1) >> row_bits) + 1;
    across = unsigned((columns - 1) >> column_bits) + 1;
    total = (unsigned((count - 1) >> item_bits()) + 1) * down * across;
  }

  __device__ int item_bits() const { return TILE_BITS - row_bits - column_bits; }

  __device__ Corner corner(unsigned tile) const {
    unsigned band = tile / across;
    return {Index(band / down) << item_bits(), Index(band % down) << row_bits, Index(tile % across) << column_bits};
  }

  // Calls body(item, i, j, place) for this thread's elements of a tile. `place` numbers them by rows.
  template <class Body>
  __device__ void visit(Corner corner, bool by_columns, Body body) const {
    int row_mask = (1 << row_bits) - 1, column_mask = (1 << column_bits) - 1;
#pragma unroll
    for (int step = 0; step < TILE / THREADS; ++step) {
      int at = step * THREADS + threadIdx.x, item = at >> (row_bits + column_bits);
      int i = (by_columns ? at : at >> column_bits) & row_mask, j = (by_columns ? at >> row_bits : at) & column_mask;
      if (corner.item + item < count && corner.row + i < rows && corner.column + j < columns) {
        body(corner.item + item, corner.row + i, corner.column + j, (((item << row_bits) + i) << column_bits) + j);
      }
    }
  }
};

// Calls body(item, i, j) for each element. Neighbouring threads have neighbouring j.
template <class Body>
__device__ void for_each_element(Index count, Index rows, Index columns, Body body) {
  Tiles tiles(count, rows, columns, 0);
  for (unsigned tile = blockIdx.x; tile < tiles.total; tile += gridDim.x) {
    tiles.visit(tiles.corner(tile), false, [&](Index item, Index i, Index j, int) { body(item, i, j); });
  }
}

// Calls write(item, i, j, read(item, i, j)) for each element. Neighbouring threads read neighbouring j, and write
// neighbouring i. The values change hands in shared memory, where a gap after each warp's worth spreads a column over
// the banks. The whole block must call it.
template <class Read, class Write>
__device__ void transpose(Index count, Index rows, Index columns, Read read, Write write) {
  Tiles tiles(count, rows, columns, bits_for(WARP, TILE_BITS));
  auto held = [](int place) -> T& { return shared_memory<T>()[place + place / WARP]; };
  for (unsigned tile = blockIdx.x; tile < tiles.total; tile += gridDim.x) {
    Tiles::Corner corner = tiles.corner(tile);
    tiles.visit(corner, false, [&](Index item, Index i, Index j, int place) { held(place) = read(item, i, j); });
    __syncthreads();
    tiles.visit(corner, true, [&](Index item, Index i, Index j, int place) { write(item, i, j, held(place)); });
    __syncthreads();
  }
}

// Merges term(position, step) over the steps, by a team for each position, and calls write(position, total).
// teams.cuh explains `along_rows`. The whole block must call it.
template <class Value, class Term, class Merge, class Write>
__device__ void reduce_each(bool along_rows, Index positions, Index steps, Value none, Term term, Merge merge,
                            Write write) {
  constexpr int STEPS_PER_THREAD = TILE / THREADS;
  int size = lesser(THREADS, 1 << bits_for((steps - 1) / STEPS_PER_THREAD + 1, TILE_BITS));
  Team team(along_rows, positions, size, 1);
  for (Index first = Index(blockIdx.x) * team.width; first < positions; first += Index(gridDim.x) * team.width) {
    Index position = first + team.seat;
    Value total = none;
    for (Index step = team.member; position < positions && step < steps; step += size) {
      total = merge(total, term(position, step));
    }
    total = team.merged(total, merge);
    if (position < positions && team.member == 0) write(position, total);
  }
}

// The libraries' batched routines take a list of the matrices' addresses.
__device__ inline void list_matrices(Index* list, const T* stack, Index count, Index step) {
  FOR_EACH_IN_GRID(item, count) list[item] = address_of(stack + item * step);
}
