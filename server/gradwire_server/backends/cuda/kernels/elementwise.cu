// The steps of the formulas between one cuBLAS call and the next. CuPy's own would flush subnormals.
#include "tensor.cuh"

KERNEL cast(Tensor from, Tensor to, Index cells) {
  FOR_EACH_IN_GRID(i, cells) to.store(i, from[i]);
}

// One cell of a stack of matrices.
struct Cell {
  Index item, row, column;

  __device__ Cell(Index flat, Index rows, Index columns)
      : item(flat / columns / rows), row(flat / columns % rows), column(flat % columns) {}
  __device__ Index in(Index item_step, Index row_step) const { return item * item_step + row * row_step + column; }
};

KERNEL triu(Tensor a, Index item_step, Index row_step, Tensor upper, Index count, Index rows, Index columns) {
  FOR_EACH_IN_GRID(i, count * rows * columns) {
    Cell cell(i, rows, columns);
    upper.store(i, cell.row <= cell.column ? a[cell.in(item_step, row_step)] : T(0));
  }
}

// n = tril(p - p^H, -1) + i Im diag(p)
KERNEL skew_lower(Tensor p, Index item_step, Index row_step, Tensor n, Index count, Index k) {
  FOR_EACH_IN_GRID(i, count * k * k) {
    Cell cell(i, k, k);
    T value = 0;
    if (cell.row == cell.column) {
      value = without_real(p[cell.in(item_step, row_step)]);
    } else if (cell.row > cell.column) {
      Index mirror = cell.item * item_step + cell.column * row_step + cell.row;
      value = p[cell.in(item_step, row_step)] - conj(p[mirror]);
    }
    n.store(i, value);
  }
}

// target += alpha values
KERNEL add(Tensor target, Index target_item_step, Index target_row_step, Tensor values, Index item_step,
           Index row_step, double alpha, Index count, Index rows, Index columns) {
  FOR_EACH_IN_GRID(i, count * rows * columns) {
    Cell cell(i, rows, columns);
    Index at = cell.in(target_item_step, target_row_step);
    target.store(at, target[at] + values[cell.in(item_step, row_step)] * Real(alpha));
  }
}
