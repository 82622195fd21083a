"""The inverse, QR and Cholesky gradients of large matrices, as matrix products on panels that the threads share.

They take the steps of the ops' formulas, but skip the blocks of triangles that are zero, and make fewer copies.
"""

from collections.abc import Callable

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import chains, parallel
from gradwire_server.backends.cpu.library.triangular import BlockedTriangle
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops.layout import Signature
from gradwire_server.ops.qr import pivots_needed

_MIN_PANEL_ROWS = 64
# Triangles are cut into tiles of this side, to leave out those that are zero.
_TILE = 256


def inverse_grad(pool: Pool, signature: Signature, y: Array, dy: Array, da: Array) -> None:
    """Each thread takes its rows or columns through both products and into the result, so none waits for another."""
    n = da.shape[1]
    if chains.suits_our_kernel(n, da.dtype):
        for item in range(len(da)):
            chains.between_transposes(pool, y[item], dy[item], da[item], scale=-1)
        return

    def run(first: int, last: int) -> None:
        for item in range(first // n, -(-last // n)):
            rows = slice(max(first - item * n, 0), min(last - item * n, n))
            t = np.empty_like(da[item, rows])
            blas.matmul(t, y[item, :, rows], dy[item], True, False, alpha=-1, beta=0)
            blas.matmul(da[item, rows], t, y[item], False, True, alpha=1, beta=0)

    pool.share(len(da) * n, _MIN_PANEL_ROWS, run)


def qr_grad(
    pool: Pool, signature: Signature, q: Array, r: Array, dq: Array | None, dr: Array | None, x: None, *outputs: Array
) -> None:
    (da, codes), j = outputs, pivots_needed(signature)

    def run(item: int) -> None:
        codes[item] = _first_zero(r[item].diagonal()[:j])
        _qr_grad(
            pool, q[item], r[item], None if dq is None else dq[item], None if dr is None else dr[item], da[item], j
        )

    parallel.each(pool, range(len(da)), run)


def _qr_grad(pool: Pool, q: Array, r: Array, dq: Array | None, dr: Array | None, da: Array, j: int) -> None:
    m, k = q.shape
    tall = m > k and dq is not None
    qh_dq = np.zeros((k, k), q.dtype) if dq is None else np.empty((k, k), q.dtype)
    if dq is not None:
        _by_shares(pool, k, 2 * m * k * k, lambda rows: blas.matmul(qh_dq[rows], q[:, rows], dq, True, False, 1, 0))
    p = qh_dq.copy() if tall else qh_dq
    inner = np.zeros(r.shape, r.dtype) if dr is None else _triangle(pool, dr, lower=False)
    if dr is not None:
        _subtract_product(pool, p, inner, _triangle(pool, r, lower=False))

    def add_quotient(rows: slice) -> None:
        n = _skew_lower(p, rows, k if tall else rows.stop)
        if tall:
            n -= qh_dq[rows]
        if width := min(n.shape[1], j):
            blas.triangular("trsm", r[:width, :width], n[:, :width], lower=False, adjoint=True, unit=False, right=True)
            inner[rows, :width] += n[:, :width]

    parallel.each(pool, parallel.blocks(k)[::-1], add_quotient)
    triangle = BlockedTriangle(pool, r, m, lower=False, adjoint=True, right=True) if tall else None

    def finish(rows: slice) -> None:
        if triangle is not None and dq is not None:
            da[rows] = dq[rows]
            triangle.divide(da[rows])
        blas.matmul(da[rows], q[rows], inner, False, False, 1, 1 if tall else 0)

    _by_shares(pool, m, 2 * k * da.size, finish)


def cholesky_grad(pool: Pool, signature: Signature, factor: Array, g: Array, da: Array, codes: Array) -> None:
    def run(item: int) -> None:
        lower = _triangle(pool, factor[item], lower=True)
        if np.isfinite(lower).all():
            codes[item] = _first_zero(lower.diagonal())
            _cholesky_grad(pool, lower, _triangle(pool, g[item], lower=True), da[item])
        else:
            da[item] = np.nan

    parallel.each(pool, range(len(da)), run)


def _cholesky_grad(pool: Pool, factor: Array, g: Array, da: Array) -> None:
    n = len(da)

    def phi_over_factor(rows: slice) -> None:
        start, stop = rows.start, rows.stop
        phi, corner = da[rows, :stop], da[rows, rows]
        blas.matmul(phi, factor[start:, rows], g[start:, :stop], True, False, 0.5, 0)
        corner[...], da[rows, stop:] = np.tril(corner), 0
        np.fill_diagonal(corner, corner.diagonal() / 2)
        blas.triangular("trsm", factor[:stop, :stop], phi, lower=True, adjoint=False, unit=False, right=True)

    def add_adjoint(rows: slice) -> None:
        for columns in parallel.blocks(rows.stop):
            total = da[rows, columns] + _adjoint(da[columns, rows])
            da[rows, columns], da[columns, rows] = total, total.conj().T

    longest_first = parallel.blocks(n)[::-1]
    parallel.each(pool, longest_first, phi_over_factor)
    triangle = BlockedTriangle(pool, factor, n, lower=True, adjoint=True)
    _by_shares(pool, n, n**3, lambda columns: triangle.divide(da[:, columns]))
    parallel.each(pool, longest_first, add_adjoint)


def _by_shares(pool: Pool, length: int, flops: int, task: Callable[[slice], None]) -> None:
    parallel.each(pool, parallel.shares(0, length, parallel.useful_threads(pool, flops)), task)


def _triangle(pool: Pool, a: Array, *, lower: bool) -> Array:
    """A copy of one triangle of a matrix that is not tall."""
    out = np.empty(a.shape, a.dtype)

    def copy(rows: slice) -> None:
        before, after = slice(rows.start), slice(rows.stop, None)
        kept, cleared = (before, after) if lower else (after, before)
        out[rows, kept], out[rows, cleared] = a[rows, kept], 0
        out[rows, rows] = (np.tril if lower else np.triu)(a[rows, rows])

    parallel.each(pool, parallel.blocks(len(a)), copy)
    return out


def _subtract_product(pool: Pool, c: Array, a: Array, b: Array) -> None:
    """c ← c − a bᴴ, for upper triangular a and b."""

    def subtract(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        start = max(rows.start, columns.start)
        blas.matmul(c[rows, columns], a[rows, start:], b[columns, start:], False, True, -1, 1)

    places = parallel.blocks(len(c), _TILE)
    parallel.each(pool, [(rows, columns) for rows in places for columns in places], subtract)


def _skew_lower(p: Array, rows: slice, width: int) -> Array:
    """Some rows of tril(p − pᴴ, −1) + i·Im diag(p), as far as a column that is past their diagonal."""
    n = np.zeros((rows.stop - rows.start, width), p.dtype)
    np.subtract(p[rows, : rows.stop], _adjoint(p[: rows.stop, rows]), out=n[:, : rows.stop])
    n[:, rows] = np.tril(n[:, rows], -1)
    if p.dtype.kind == "c":
        np.fill_diagonal(n[:, rows].imag, p.diagonal()[rows].imag)
    return n


def _adjoint(block: Array) -> Array:
    # The copy is compact, so that reading it across stays in cache.
    return np.asarray(np.conjugate(block) if block.dtype.kind == "c" else block.copy()).T


def _first_zero(pivots: Array) -> int:
    """One more than its index, or 0."""
    zeros = np.flatnonzero(pivots == 0)
    return int(zeros[0]) + 1 if zeros.size else 0
