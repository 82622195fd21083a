"""The QR factorisation, by LAPACK's Householder reflections."""

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.pool import Pool

# NumPy loops over a stack in C, but widens it to double precision. That pays for matrices of up to this many elements.
MAX_FOR_NUMPY = 256
# LAPACK is given room to apply this many reflections at once.
REFLECTIONS = 64


def qr(pool: Pool, a: Array, q: Array, r: Array) -> None:
    """Factorise a as q r. The shape of q says whether the factors are reduced or complete."""
    _, m, n = a.shape
    elements = m * max(n, q.shape[2])
    factorise = _with_numpy if elements <= MAX_FOR_NUMPY else _with_lapack
    parallel.in_pieces(pool, factorise, a, q, r, elements=elements, flops=8 * elements * min(m, n))


def _with_numpy(a: Array, q: Array, r: Array) -> None:
    q[...], r[...] = np.linalg.qr(a, "complete" if q.shape[1] == q.shape[2] else "reduced")


def _with_lapack(a: Array, q: Array, r: Array) -> None:
    (count, m, n), width = a.shape, q.shape[2]
    rank, longest = min(m, n), max(n, width)
    by_columns = np.zeros((count, longest, m), a.dtype)
    by_columns[:, :n] = a.swapaxes(1, 2)
    scales, info = np.empty((count, rank), a.dtype), np.empty(1, np.int32)
    work = np.empty(longest * min(rank, REFLECTIONS), a.dtype)
    blas.call_each("geqrf", by_columns, m, n, by_columns, m, scales, work, len(work), info)
    r[:, rank:] = 0
    for rows in parallel.blocks(rank):
        r[:, rows] = by_columns[:, :n, rows].swapaxes(1, 2)
        r[:, rows, : rows.start] = 0
        r[:, rows, rows] = np.triu(r[:, rows, rows])
    routine = "ungqr" if a.dtype.kind == "c" else "orgqr"
    blas.call_each(routine, by_columns, m, width, rank, by_columns, m, scales, work, len(work), info)
    q[...] = by_columns[:, :width].swapaxes(1, 2)
