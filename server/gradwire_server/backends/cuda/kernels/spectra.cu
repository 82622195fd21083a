// The steps before and after cuSOLVER's eigenvalue and singular value routines.
//
// Those routines square elements, and promise nothing for NaN or inf. So each matrix is first scaled by a power of two
// into a safe range, and one that is not finite is replaced with the identity. Its results then become NaN.
#include "tiles.cuh"

// A matrix's peak is the exponent of its largest element, plus BIAS. It starts as zero, and stays so if all are zero.
constexpr int BIAS = 2000, NOT_FINITE = 2 * BIAS;
constexpr int MAX_EXPONENT = sizeof(Real) == 4 ? 30 : 400;

// Scaling up is exact. Scaling down may lose the smallest elements, so it goes no further than it must.
__device__ inline int shift_for(int peak) {
  int exponent = peak - BIAS;
  return peak == 0 ? 0 : exponent < 0 ? -exponent : lesser(0, MAX_EXPONENT - exponent);
}

// A Hermitian matrix is read in its lower triangle.
KERNEL find_peaks(const T* a, int* peaks, Index count, Index m, Index n, Index hermitian) {
  for_each_element(count, m, n, [&](Index item, Index i, Index j) {
    Real magnitude = hermitian && i < j ? 0 : size(a[(item * m + i) * n + j]);
    if (magnitude == 0) return;
    int exponent = 0;
    frexp(double(magnitude), &exponent);
    int peak = magnitude < infinity() ? exponent + BIAS : NOT_FINITE;
    if (peak > peaks[item]) atomicMax(peaks + item, peak);
  });
}

// Copies m×n matrices, scaled. With `by_columns`, the copies are column-major.
KERNEL scale_matrices(const T* a, const int* peaks, T* copies, Index count, Index m, Index n, Index hermitian,
                      Index by_columns) {
  auto read = [&](Index item, Index i, Index j) {
    if (peaks[item] == NOT_FINITE) return T(i == j ? 1 : 0);
    T value = hermitian && i < j ? T(0) : a[(item * m + i) * n + j];
    return T(scaled(Wide(hermitian && i == j ? T(real(value)) : value), shift_for(peaks[item])));
  };
  if (by_columns) {
    auto write = [&](Index item, Index i, Index j, T value) { copies[(item * n + j) * m + i] = value; };
    transpose(count, m, n, read, write);
  } else {
    auto copy = [&](Index item, Index i, Index j) { copies[(item * m + i) * n + j] = read(item, i, j); };
    for_each_element(count, m, n, copy);
  }
}

// Undoes the scaling of each matrix's k values, in place, and turns the routine's infos into codes.
KERNEL finish_values(Real* values, const int* peaks, const int* infos, int* codes, Index count, Index k) {
  for_each_element(1, count, k, [&](Index, Index item, Index i) {
    Real& value = values[item * k + i];
    bool is_finite = peaks[item] != NOT_FINITE;
    value = is_finite && !infos[item] ? Real(scaled(double(value), -shift_for(peaks[item]))) : not_a_number();
    if (i == 0) codes[item] = is_finite && infos[item];
  });
}

enum Layout { BY_COLUMNS, BY_ROWS, CONJUGATED_BY_ROWS };

// Copies the first m×n elements of each of the routine's matrices, which are `step` apart, into row-major ones.
KERNEL finish_vectors(const T* found, const int* peaks, const int* infos, T* vectors, Index count, Index m, Index n,
                      Index step, Index layout) {
  auto read = [&](Index item, Index at) {
    return peaks[item] == NOT_FINITE || infos[item] ? T(not_a_number()) : found[item * step + at];
  };
  auto write = [&](Index item, Index j, Index i, T value) { vectors[(item * m + i) * n + j] = value; };
  if (layout == BY_COLUMNS) {
    transpose(count, n, m, [&](Index item, Index j, Index i) { return read(item, j * m + i); }, write);
  } else {
    for_each_element(count, m, n, [&](Index item, Index i, Index j) {
      T value = read(item, i * n + j);
      write(item, j, i, layout == CONJUGATED_BY_ROWS ? conj(value) : value);
    });
  }
}
