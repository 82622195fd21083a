"""LU, Cholesky and triangular solves of stacks. LAPACK takes one at a time; many small ones go column by column."""

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas


def lu(a: Array) -> tuple[Array, Array, Array]:
    count, n, _ = a.shape
    items, order = np.arange(count), np.tile(np.arange(n), (count, 1))
    swaps = np.empty((count, n), np.int32)
    if _many_and_small(a):
        packed = a.copy()
        for k in range(n):
            swaps[:, k] = rows = k + np.abs(packed[:, k:, k]).argmax(axis=1)
            packed[items, k], packed[items, rows] = packed[items, rows], packed[items, k]
            pivots = packed[:, k, k, None]
            packed[:, k + 1 :, k] /= np.where(pivots == 0, 1, pivots)
            packed[:, k + 1 :, k + 1 :] -= packed[:, k + 1 :, k, None] * packed[:, k, None, k + 1 :]
    else:
        by_columns = a.swapaxes(1, 2).copy()
        for matrix, rows in zip(by_columns, swaps, strict=True):
            blas.call("getrf", a.dtype, n, n, matrix, n, rows, np.empty(1, np.int32))
        packed, swaps = by_columns.swapaxes(1, 2), swaps - 1
    moved = swaps != np.arange(n)
    for k in np.flatnonzero(moved.any(axis=0)).tolist():
        order[items, k], order[items, swaps[:, k]] = order[items, swaps[:, k]], order[items, k]
    return packed, order, moved.sum(axis=1) % 2 == 1


def cholesky(factor: Array) -> Array:
    """Factorises the lower triangles of a contiguous stack in place, and returns the faults."""
    count, n, _ = factor.shape
    faults = np.zeros(count, np.int32)
    if not _many_and_small(factor):
        for item, matrix in enumerate(factor):
            blas.call("potrf", factor.dtype, b"U", n, matrix, n, faults[item:])  # Fortran sees the transpose
        return faults
    for k in range(n):
        square = factor[:, k, k].real.copy()
        faults[(faults == 0) & ~(square > 0)] = k + 1
        factor[:, k, k] = pivots = np.sqrt(square)
        factor[:, k + 1 :, k] /= pivots[:, None]
        factor[:, k + 1 :, k + 1 :] -= factor[:, k + 1 :, k, None] * factor[:, None, k + 1 :, k].conj()
    return faults


def solve_triangular(t: Array, x: Array, lower: bool, adjoint: bool, unit: bool) -> None:
    """x ← t⁻¹ x or t⁻ᴴ x. Both have contiguous rows, which may be spaced apart."""
    count, n, k = x.shape
    if not (_many_and_small(t) and k <= 16):
        for item in range(count):
            blas.solve_triangular(t[item], x[item], lower, adjoint, unit)
        return
    if adjoint:
        t, lower = t.conj().swapaxes(1, 2), not lower
    for row in range(n) if lower else reversed(range(n)):
        if not unit:
            x[:, row] /= t[:, row, row, None]
        rest = slice(row + 1, n) if lower else slice(row)
        x[:, rest] -= t[:, rest, row, None] * x[:, None, row]


def _many_and_small(a: Array) -> bool:
    return bool(a.shape[1] <= 16 and len(a) > 2 * a.shape[1])
