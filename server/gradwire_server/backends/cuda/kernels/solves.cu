// The steps before and after cuBLAS's triangular solves and products.
#include "tiles.cuh"

// Makes the n×k right-hand sides x that trsm solves in place: the rows of b in the given order. With no b they are
// the identity's, and with no order they stay in theirs. It also lists the triangles and then x, if asked to.
KERNEL gather_rows(const T* b, const int* orders, T* x, const T* triangles, Index* lists, Index count, Index n,
                   Index k) {
  if (lists) {
    list_matrices(lists, triangles, count, n * n);
    list_matrices(lists + count, x, count, n * k);
  }
  for_each_element(count, n, k, [&](Index item, Index i, Index j) {
    Index source = orders ? orders[item * n + i] : i;
    x[(item * n + i) * k + j] = b ? b[(item * n + source) * k + j] : T(source == j ? 1 : 0);
  });
}

// The reverse: x[order] = b.
KERNEL scatter_rows(const T* b, const int* orders, T* x, Index count, Index n, Index k) {
  for_each_element(count, n, k, [&](Index item, Index i, Index j) {
    x[(item * n + orders[item * n + i]) * k + j] = b[(item * n + i) * k + j];
  });
}

// Makes x the identity, as far as `reach` columns right of its diagonal. If there are orders, it inverts them.
// If asked to, it makes lists as `gather_rows` does for each panel of `width` columns, from its place on the diagonal.
KERNEL start_inverse(T* x, const T* triangles, Index* lists, const int* orders, int* inverse_orders, Index count,
                     Index n, Index width, Index reach) {
  for (Index first = 0; lists && first < n; first += width, lists += 2 * count) {
    list_matrices(lists, triangles + first * (n + 1), count, n * n);
    list_matrices(lists + count, x + first * (n + 1), count, n * n);
  }
  for_each_element(count, n, n, [&](Index item, Index i, Index j) {
    if (j < i + reach) x[(item * n + i) * n + j] = T(i == j ? 1 : 0);
    if (orders && i == j) inverse_orders[item * n + orders[item * n + i]] = int(i);
  });
}

// x = y[:, order]. The reads jump about within a row, which the cache holds.
KERNEL permute_columns(const T* y, const int* orders, T* x, Index count, Index n) {
  for_each_element(count, n, n, [&](Index item, Index i, Index j) {
    x[(item * n + i) * n + j] = y[(item * n + i) * n + orders[item * n + j]];
  });
}

// Completes Hermitian matrices from their lower triangles.
KERNEL mirror(T* x, Index count, Index n) {
  auto read = [&](Index item, Index i, Index j) { return i < j ? T(0) : x[(item * n + i) * n + j]; };
  transpose(count, n, n, read, [&](Index item, Index i, Index j, T value) {
    if (i >= j) x[(item * n + j) * n + i] = i == j ? T(real(value)) : conj(value);
  });
}

#if IS_SINGLE
// Adds up a stack of m×n matrices, in double precision. The total may have any strides.
KERNEL add_runs(const T* terms, T* total, Index count, Index m, Index n, Index down, Index across) {
  auto term = [&](Index at, Index item) { return Wide(terms[item * m * n + at]); };
  auto add = [](Wide a, Wide b) { return a + b; };
  reduce_each(false, m * n, count, Wide(0), term, add, [&](Index at, Wide sum) {
    total[at / n * down + at % n * across] = T(sum);
  });
}
#endif
