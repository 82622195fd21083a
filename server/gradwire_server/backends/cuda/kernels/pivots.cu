// From LAPACK's row swaps, which count from 1, to the order of the rows and whether it is an odd permutation.
#include "grid.cuh"

KERNEL order_of_swaps(Buffer swaps, Buffer orders, Buffer odd, Index count, Index n) {
  FOR_EACH_IN_GRID(item, count) {
    Index* order = orders.as<Index>() + item * n;
    for (Index row = 0; row < n; ++row) order[row] = row;
    bool is_odd = false;
    for (Index row = 0; row < n; ++row) {
      // A matrix of NaNs may leave any number here.
      Index other = greater(row, lesser(Index(swaps.as<int>()[item * n + row]) - 1, n - 1));
      Index moved = order[other];
      order[other] = order[row];
      order[row] = moved;
      is_odd ^= other != row;
    }
    odd.as<bool>()[item] = is_odd;
  }
}
