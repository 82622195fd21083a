// The steps before and after cuFFT's transforms. T is complex.
#include "tiles.cuh"

KERNEL copy_reals(const Real* x, Real* y, Index count) {
  FOR_EACH_IN_GRID(at, count) y[at] = x[at];
}

KERNEL swap_axes(const T* x, T* y, Index count, Index m, Index n) {
  auto read = [&](Index item, Index i, Index j) { return x[(item * m + i) * n + j]; };
  transpose(count, m, n, read, [&](Index item, Index i, Index j, T value) { y[(item * n + j) * m + i] = value; });
}

// Copies the half spectra of signals whose shape is depth×rows×n, without the parts that a real signal cannot have.
//
// NumPy ignores those parts, but cuFFT's result is undefined with them. They lie where the last axis's frequency is
// its own negative. There each element must be the conjugate of the one at the opposite frequencies.
KERNEL copy_spectra(const T* x, T* y, Index count, Index depth, Index rows, Index n) {
  Index half = n / 2 + 1;
  for_each_element(count * depth, rows, half, [&](Index plane, Index i, Index j) {
    Index at = (plane * rows + i) * half + j;
    T value = x[at];
    if (j == 0 || 2 * j == n) {
      Index level = depth > 1 ? plane % depth : 0, opposite_plane = level ? plane + depth - 2 * level : plane;
      Index opposite = (opposite_plane * rows + (i ? rows - i : 0)) * half + j;
      value = opposite == at ? T(real(value)) : value * Real(0.5) + conj(x[opposite]) * Real(0.5);
    }
    y[at] = value;
  });
}
