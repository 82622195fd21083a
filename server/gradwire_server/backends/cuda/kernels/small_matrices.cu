// Whole gradients of matrices that fit in shared memory. Each block takes `per_block` of them, and
// global memory is read once and written once.
#include "matrices.cuh"

// dA = -Y^H dY Y^H
KERNEL inverse_grad(Tensor ys, Tensor dys, Tensor das, Index count, Index per_block, Index order) {
  int n = int(order);
  Block block(count, per_block);
  Matrices y = block.take(n, n), dy = block.take(n, n), t = block.take(n, n);
  y.load(ys);
  dy.load(dys);
  __syncthreads();

  t.for_each([&](int item, int i, int c) {
    T total = 0;
    for (int s = 0; s < n; ++s) total += conj(y(item, s, i)) * dy(item, s, c);
    t(item, i, c) = total;
  });
  __syncthreads();

  t.for_each([&](int item, int i, int c) {
    T total = 0;
    for (int s = 0; s < n; ++s) total -= t(item, i, s) * conj(y(item, c, s));
    das.store(t.in_stack(item, i, c), total);
  });
}

// The steps of ops/linalg/qr.py for reduced factors, with the sums cut short at the triangles' edges.
KERNEL qr_grad(Tensor qs, Tensor rs, Tensor dqs, Tensor drs, Tensor das, int* faults, Index count,
               Index per_block, Index rows, Index columns, Index pivots) {
  int m = int(rows), n = int(columns), k = lesser(m, n), j = int(pivots);
  Block block(count, per_block);
  Matrices q = block.take(m, k), b = block.take(m, k), r = block.take(k, n), dr = block.take(k, n);
  Matrices p = block.take(k, k), w = block.take(k, k);
  q.load(qs);
  b.load(dqs);
  r.load(rs);
  dr.load(drs);
  __syncthreads();

  block.for_each_line(1, [&](int item, int) {
    int fault = 0;
    for (int c = j - 1; c >= 0; --c) {
      if (size(r(item, c, c)) == 0) fault = c + 1;
    }
    faults[block.first + item] = fault;
  });

  // P = Q^H dQ - dR R^H. W starts as -Q^H dQ if tall, else as zero.
  p.for_each([&](int item, int i, int c) {
    T total = 0;
    for (int s = 0; s < m; ++s) total += conj(q(item, s, i)) * b(item, s, c);
    w(item, i, c) = m > k ? -total : T(0);
    for (int s = greater(i, c); s < n; ++s) total -= dr(item, i, s) * conj(r(item, c, s));
    p(item, i, c) = total;
  });
  __syncthreads();

  // W += tril(P - P^H, -1) + i Im diag(P)
  w.for_each([&](int item, int i, int c) {
    if (i == c) w(item, i, c) += without_real(p(item, i, c));
    if (i > c) w(item, i, c) += p(item, i, c) - conj(p(item, c, i));
  });
  __syncthreads();

  // B = Q W, plus dQ if tall
  b.for_each([&](int item, int i, int c) {
    T total = m > k ? b(item, i, c) : T(0);
    for (int s = 0; s < k; ++s) total += q(item, i, s) * w(item, s, c);
    b(item, i, c) = total;
  });
  __syncthreads();

  // B[:, :j] = B[:, :j] R[:j, :j]^-H, where no row depends on another
  block.for_each_line(m, [&](int item, int i) {
    for (int c = j - 1; c >= 0; --c) {
      T total = b(item, i, c);
      for (int s = c + 1; s < j; ++s) total -= b(item, i, s) * conj(r(item, c, s));
      b(item, i, c) = total / conj(r(item, c, c));
    }
  });
  __syncthreads();

  // dA = Q dR, plus B in the first j columns
  Matrices da{nullptr, block.count, m, n, block.first};
  da.for_each([&](int item, int i, int c) {
    T total = c < j ? b(item, i, c) : T(0);
    for (int s = 0; s < lesser(c + 1, k); ++s) total += q(item, i, s) * dr(item, s, c);
    das.store(da.in_stack(item, i, c), total);
  });
}

// Turns column c of `a` into a Householder vector below the diagonal, as LAPACK's larfg does.
// Returns the reflector's scale, tau.
__device__ inline T make_reflector(Matrices a, int item, int c) {
  T alpha = a(item, c, c);
  Real peak = fabs(imag(alpha));
  for (int s = c + 1; s < a.rows; ++s) peak = max_or_nan(peak, size(a(item, s, c)));
  if (peak == 0) return 0;

  peak = max_or_nan(peak, size(alpha));
  Real total = 0;
  for (int s = c; s < a.rows; ++s) total += squared(a(item, s, c) / peak);
  Real beta = -copysign(sqrt(total), real(alpha));
  alpha = alpha / peak;
  for (int s = c + 1; s < a.rows; ++s) a(item, s, c) = a(item, s, c) / peak / (alpha - T(beta));
  a(item, c, c) = beta * peak;
  return (T(beta) - alpha) / beta;
}

// Applies I - tau v v^H to one column of `target`, with v from column c of `a`.
__device__ inline void reflect(Matrices a, int item, int c, T tau, Matrices target, int column) {
  T along = target(item, c, column);
  for (int s = c + 1; s < a.rows; ++s) along += conj(a(item, s, c)) * target(item, s, column);
  along = along * tau;
  target(item, c, column) -= along;
  for (int s = c + 1; s < a.rows; ++s) target(item, s, column) -= a(item, s, c) * along;
}

// The factors, with LAPACK's signs. cuSOLVER would take several launches for each matrix.
KERNEL qr(Tensor as, Tensor qs, Tensor rs, Index count, Index per_block, Index rows, Index columns, Index q_columns) {
  int m = int(rows), n = int(columns), k = int(q_columns), reflectors = lesser(m, n);
  Block block(count, per_block);
  Matrices a = block.take(m, n), q = block.take(m, k), tau = block.take(1, reflectors);
  a.load(as);
  __syncthreads();

  for (int c = 0; c < reflectors; ++c) {
    block.for_each_line(1, [&](int item, int) { tau(item, 0, c) = make_reflector(a, item, c); });
    __syncthreads();
    block.for_each_line(n - c - 1, [&](int item, int line) {
      reflect(a, item, c, conj(tau(item, 0, c)), a, c + 1 + line);
    });
    __syncthreads();
  }

  block.for_each_line(k, [&](int item, int column) {
    for (int s = 0; s < m; ++s) q(item, s, column) = Real(s == column);
    for (int c = lesser(column, reflectors - 1); c >= 0; --c) reflect(a, item, c, tau(item, 0, c), q, column);
  });
  __syncthreads();

  q.for_each([&](int item, int i, int c) { qs.store(q.in_stack(item, i, c), q(item, i, c)); });
  Matrices r{nullptr, block.count, k, n, block.first};
  r.for_each([&](int item, int i, int c) { rs.store(r.in_stack(item, i, c), i <= c ? a(item, i, c) : T(0)); });
}
