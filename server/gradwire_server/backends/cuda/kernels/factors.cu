// The steps before and after cuSOLVER's factorisations and cuBLAS's triangular solves and products.
//
// Our matrices are row-major, and the libraries factorise column-major ones. So each is copied there and back, and
// those two passes also give it the checks that the libraries lack.
#include "numbers.cuh"

// What `to_columns` finds in a matrix. Both start as zero.
struct Findings {
  int not_finite, has_large;
};

// The libraries' LU multiplies by a pivot's reciprocal, which overflows if the pivot is subnormal. Scaling the matrix
// by LIFT first makes every such pivot normal, and is exact. A matrix with a LARGE element has no room for it.
constexpr Real LIFT = sizeof(Real) == 4 ? 0x1p24 : 0x1p53;
constexpr Real LARGE = sizeof(Real) == 4 ? 0x1p30 : 0x1p400;

// One element of a stack of row-major matrices.
struct Place {
  Index item, row, column;

  __device__ Place(Index flat, Index rows, Index columns)
      : item(flat / columns / rows), row(flat / columns % rows), column(flat % columns) {}
};

// The libraries' batched routines take a list of the matrices' addresses.
__device__ inline void list_matrices(Index* list, const T* stack, Index count, Index size) {
  if (!list) return;
  FOR_EACH_IN_GRID(item, count) list[item] = address_of(stack + item * size);
}

// Copies m×n matrices into column-major ones, `step` elements apart. A Hermitian one is read in its lower triangle.
KERNEL to_columns(const T* a, T* columns, Findings* findings, Index* list, Index count, Index m, Index n, Index step,
                  Index hermitian) {
  list_matrices(list, columns, count, step);
  FOR_EACH_IN_GRID(at, count * m * n) {
    auto [item, j, i] = Place(at, n, m);
    T value = hermitian && i < j ? T(0) : a[(item * m + i) * n + j];
    if (findings && !(size(value) < infinity())) findings[item].not_finite = 1;
    if (findings && size(value) > LARGE) findings[item].has_large = 1;
    columns[item * step + j * m + i] = hermitian && i == j ? T(real(value)) : value;
  }
}

// Copies back the leading rows×n block of column-major matrices with m rows, or else its upper triangle.
KERNEL from_columns(const T* columns, T* a, Index count, Index m, Index step, Index rows, Index n, Index upper) {
  FOR_EACH_IN_GRID(at, count * rows * n) {
    auto [item, i, j] = Place(at, rows, n);
    a[at] = upper && i > j ? T(0) : columns[item * step + j * m + i];
  }
}

KERNEL lift(T* columns, const Findings* findings, Index count, Index n) {
  FOR_EACH_IN_GRID(at, count * n * n) {
    if (!findings[at / (n * n)].has_large) columns[at] = columns[at] * LIFT;
  }
}

// From getrf's factors and its row swaps, which count from 1, to the results of the op Lu.
KERNEL finish_lu(const T* columns, const int* swaps, const Findings* findings, T* packed, int* orders, T* signs,
                 int* codes, Index count, Index n) {
  auto element = [&](Index item, Index i, Index j) {
    if (findings[item].not_finite) return T(not_a_number());
    T value = columns[(item * n + j) * n + i];
    return i <= j && !findings[item].has_large ? value * (1 / LIFT) : value;
  };
  // A matrix of NaNs may leave any number among the swaps.
  auto partner = [&](Index item, Index row) { return greater(row, lesser(Index(swaps[item * n + row]) - 1, n - 1)); };

  FOR_EACH_IN_GRID(at, count * n * n) {
    auto [item, i, j] = Place(at, n, n);
    packed[at] = element(item, i, j);
  }
  // Each row finds where it came from by undoing the swaps. Later ones than its own cannot have moved it.
  FOR_EACH_IN_GRID(at, count * n) {
    Index item = at / n, source = at % n;
    for (Index row = source; row >= 0; --row) {
      Index other = partner(item, row);
      source = source == row ? other : source == other ? row : source;
    }
    orders[at] = int(source);
  }
  FOR_EACH_IN_GRID(item, count) {
    bool odd = false;
    int code = 0;
    for (Index row = n - 1; row >= 0; --row) {
      odd ^= partner(item, row) != row;
      if (size(element(item, row, row)) == 0) code = int(row) + 1;
    }
    signs[item] = T(odd ? -1 : 1);
    codes[item] = code;
  }
}

// From potrf's factors and its infos to the results of the op CholeskyFactor.
KERNEL finish_cholesky(const T* columns, const int* infos, const Findings* findings, T* factors, int* codes,
                       Index count, Index n) {
  auto has_pivot = [&](Index item, Index k) { return real(columns[(item * n + k) * n + k]) > 0; };
  // An overflow may give a pivot of NaN that potrf does not report. That spoils every later pivot, and so the last.
  auto failed = [&](Index item) { return infos[item] != 0 || !has_pivot(item, n - 1); };

  FOR_EACH_IN_GRID(at, count * n * n) {
    auto [item, i, j] = Place(at, n, n);
    T value = i < j ? T(0) : columns[(item * n + j) * n + i];
    factors[at] = findings[item].not_finite || failed(item) ? T(not_a_number()) : value;
  }
  FOR_EACH_IN_GRID(item, count) {
    int code = 0;
    if (failed(item) && !findings[item].not_finite) {
      for (code = 1; code != infos[item] && code < n && has_pivot(item, code - 1);) ++code;
    }
    codes[item] = code;
  }
}

// Makes the n×k right-hand sides x that trsm solves in place: the rows of b in the given order. With no b they are
// the identity's, and with no order they stay in theirs. It also lists x and the triangles, if asked to.
KERNEL gather_rows(const T* b, const int* orders, T* x, const T* triangles, Index* lists, Index count, Index n,
                   Index k) {
  list_matrices(lists, triangles, count, n * n);
  list_matrices(lists ? lists + count : nullptr, x, count, n * k);
  FOR_EACH_IN_GRID(at, count * n * k) {
    auto [item, i, j] = Place(at, n, k);
    Index source = orders ? orders[item * n + i] : i;
    x[at] = b ? b[(item * n + source) * k + j] : T(source == j ? 1 : 0);
  }
}

// The reverse: x[order] = b.
KERNEL scatter_rows(const T* b, const int* orders, T* x, Index count, Index n, Index k) {
  FOR_EACH_IN_GRID(at, count * n * k) {
    auto [item, i, j] = Place(at, n, k);
    x[(item * n + orders[item * n + i]) * k + j] = b[at];
  }
}

#if IS_SINGLE
// Adds up a stack of m×n matrices, a group at a time so that no one sum is long. The total may have any strides.
KERNEL add_runs(const T* terms, T* total, Index count, Index m, Index n, Index down, Index across) {
  constexpr Index GROUP = 64;
  FOR_EACH_IN_GRID(at, m * n) {
    T sum = T(0);
    for (Index first = 0; first < count; first += GROUP) {
      T group = T(0);
      for (Index item = first; item < first + GROUP && item < count; ++item) group = group + terms[item * m * n + at];
      sum = sum + group;
    }
    total[at / n * down + at % n * across] = sum;
  }
}
#endif
