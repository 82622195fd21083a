// The steps before and after cuSOLVER's LU, Cholesky and QR.
//
// Our matrices are row-major, and the libraries factorise column-major ones. So each is copied there and back, and
// those two passes also give it the checks that the libraries lack.
#include "tiles.cuh"

// What `to_columns` finds in a matrix. Both start as zero.
struct Findings {
  int not_finite, has_large;
};

// The libraries' LU multiplies by a pivot's reciprocal, which overflows if the pivot is subnormal. Scaling the matrix
// by LIFT first makes every such pivot normal, and is exact. A matrix with a LARGE element has no room for it.
constexpr Real LIFT = sizeof(Real) == 4 ? 0x1p24 : 0x1p53;
constexpr Real LARGE = sizeof(Real) == 4 ? 0x1p30 : 0x1p400;

enum Form { PLAIN, HERMITIAN, LIFTED };

// Copies m×n matrices into column-major ones, `step` elements apart. A Hermitian one is read in its lower triangle.
KERNEL to_columns(const T* a, T* columns, Findings* findings, Index* list, Index count, Index m, Index n, Index step,
                  Index form) {
  if (list) list_matrices(list, columns, count, step);
  auto read = [&](Index item, Index i, Index j) {
    return form == HERMITIAN && i < j ? T(0) : a[(item * m + i) * n + j];
  };
  transpose(count, m, n, read, [&](Index item, Index i, Index j, T value) {
    if (findings && !(size(value) < infinity())) findings[item].not_finite = 1;
    if (findings && size(value) > LARGE) findings[item].has_large = 1;
    if (form == HERMITIAN && i == j) value = T(real(value));
    columns[item * step + j * m + i] = form == LIFTED ? value * LIFT : value;
  });
}

// Copies again the matrices that had no room to be lifted. They are rare, and for the others it moves nothing.
KERNEL unlift(const T* a, T* columns, const Findings* findings, Index count, Index n) {
  if (count == 1 && !findings->has_large) return;
  auto read = [&](Index item, Index i, Index j) { return findings[item].has_large ? a[(item * n + i) * n + j] : T(0); };
  transpose(count, n, n, read, [&](Index item, Index i, Index j, T value) {
    if (findings[item].has_large) columns[(item * n + j) * n + i] = value;
  });
}

// Copies back the leading rows×n block of column-major matrices with m rows, or else its upper triangle.
KERNEL from_columns(const T* columns, T* a, Index count, Index m, Index step, Index rows, Index n, Index upper) {
  auto read = [&](Index item, Index j, Index i) { return upper && i > j ? T(0) : columns[item * step + j * m + i]; };
  transpose(count, n, rows, read, [&](Index item, Index j, Index i, T value) { a[(item * rows + i) * n + j] = value; });
}

// getrf's row swaps for one matrix. They count from 1.
//
// A row finds where it came from by undoing the swaps, last first. So that no thread undoes all n, they are cut into
// runs of SWAPS_PER_RUN, and `trace_swaps` tabulates what each run but the first does to each row.
struct Swaps {
  const int* swaps;
  Index n;

  // A matrix of NaNs may leave any number among them.
  __device__ Index partner(Index row) const { return greater(row, lesser(Index(swaps[row]) - 1, n - 1)); }

  // Where the row at `place` was before a run. Swaps after its own cannot have moved it.
  __device__ Index before_run(Index run, Index place) const {
    for (Index row = lesser(place, (run + 1) * SWAPS_PER_RUN - 1); row >= run * SWAPS_PER_RUN; --row) {
      Index other = partner(row);
      place = place == row ? other : place == other ? row : place;
    }
    return place;
  }
};

KERNEL trace_swaps(const int* swaps, int* tables, Index count, Index later_runs, Index n) {
  for_each_element(count, later_runs, n, [&](Index item, Index run, Index row) {
    tables[(item * later_runs + run) * n + row] = int(Swaps{swaps + item * n, n}.before_run(run + 1, row));
  });
}

// From getrf's factors and its swaps to the results of the op Lu.
KERNEL finish_lu(const T* columns, const int* swaps, const int* tables, const Findings* findings, T* packed,
                 int* orders, T* signs, int* codes, Index count, Index later_runs, Index n) {
  auto element = [&](Index item, Index j, Index i) {
    if (findings[item].not_finite) return T(not_a_number());
    T value = columns[(item * n + j) * n + i];
    return i <= j && !findings[item].has_large ? value * (1 / LIFT) : value;
  };
  auto write = [&](Index item, Index j, Index i, T value) { packed[(item * n + i) * n + j] = value; };
  transpose(count, n, n, element, write);

  for_each_element(1, count, n, [&](Index, Index item, Index row) {
    Index place = row;
    for (Index run = later_runs - 1; run >= 0; --run) place = tables[(item * later_runs + run) * n + place];
    orders[item * n + row] = int(Swaps{swaps + item * n, n}.before_run(0, place));
  });

  struct Pivots {
    int odd, first_zero;
  };
  auto of_row = [&](Index item, Index row) {
    bool swapped = Swaps{swaps + item * n, n}.partner(row) != row;
    return Pivots{swapped, int(size(element(item, row, row)) == 0 ? row : n)};
  };
  auto merge = [](Pivots a, Pivots b) { return Pivots{a.odd ^ b.odd, lesser(a.first_zero, b.first_zero)}; };
  reduce_each(true, count, n, Pivots{0, int(n)}, of_row, merge, [&](Index item, Pivots pivots) {
    signs[item] = T(pivots.odd ? -1 : 1);
    codes[item] = pivots.first_zero < n ? pivots.first_zero + 1 : 0;
  });
}

// From potrf's factors and its infos to the results of the op CholeskyFactor.
KERNEL finish_cholesky(const T* columns, const int* infos, const Findings* findings, T* factors, int* codes,
                       Index count, Index n) {
  auto has_pivot = [&](Index item, Index k) { return real(columns[(item * n + k) * n + k]) > 0; };
  // An overflow may give a pivot of NaN that potrf does not report. That spoils every later pivot, and so the last.
  auto failed = [&](Index item) { return infos[item] != 0 || !has_pivot(item, n - 1); };

  auto read = [&](Index item, Index j, Index i) {
    if (findings[item].not_finite || failed(item)) return T(not_a_number());
    return i < j ? T(0) : columns[(item * n + j) * n + i];
  };
  transpose(count, n, n, read, [&](Index item, Index j, Index i, T value) { factors[(item * n + i) * n + j] = value; });

  auto code_at = [&](Index item, Index k) { return int(k + 1 == infos[item] || !has_pivot(item, k) ? k + 1 : n); };
  auto least = [](int a, int b) { return lesser(a, b); };
  reduce_each(true, count, n, int(n), code_at, least, [&](Index item, int code) {
    codes[item] = failed(item) && !findings[item].not_finite ? code : 0;
  });
}
