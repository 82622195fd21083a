"""Divides a large symmetric matrix by a positive definite one from both sides, in half the arithmetic of two products.

Each of the factor's two triangles is divided out by the recursion that LAPACK's `sygst` uses.
"""

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.library.parallel import BLOCK
from gradwire_server.backends.cpu.library.triangular import triangle_mask
from gradwire_server.backends.cpu.pool import Pool

# Below this order, the recursion's small steps cost more than it saves.
MIN_SANDWICH_ORDER = 1024


def sandwich(pool: Pool, s: Array, factor: Array, v: Array, out: Array) -> None:
    """out ← s v s, for the symmetric part of a real v, and the inverse s of L Lᵀ. Of s it needs only the factor L."""
    for item in range(len(out)):
        _sandwich(pool, factor[item], v[item], out[item])


def _sandwich(pool: Pool, factor: Array, v: Array, out: Array) -> None:
    def symmetrise(rows: slice) -> None:
        for columns in parallel.blocks(rows.stop):
            out[rows, columns] = (v[rows, columns] + parallel.transposed(v[columns, rows])) * 0.5

    parallel.each(pool, parallel.blocks(len(out))[::-1], symmetrise)
    with np.errstate(all="ignore"):
        _divide(pool, factor, out, adjoint=False)
        _divide(pool, factor, out, adjoint=True)


def _divide(pool: Pool, t: Array, c: Array, *, adjoint: bool) -> None:
    """c ← T⁻¹ c T⁻ᵀ, where T is the lower triangular t, or its transpose. It reads only T's triangle of c."""
    n = len(c)
    if n <= BLOCK:
        np.copyto(c, c.T, where=~triangle_mask(n, lower=not adjoint))
        for right in False, True:
            blas.triangular("trsm", t, c, lower=True, adjoint=adjoint != right, unit=False, right=right)
        c[...] = (c + c.T) * 0.5
        return
    first, second = parallel.shares(0, n, 2)[:: -1 if adjoint else 1]
    _divide(pool, t[first, first], c[first, first], adjoint=adjoint)
    _eliminate(pool, t, c, first, second, adjoint)
    _divide(pool, t[second, second], c[second, second], adjoint=adjoint)


def _eliminate(pool: Pool, t: Array, c: Array, first: slice, second: slice, adjoint: bool) -> None:
    """With the first corner of c finished, finishes the blocks beside it, and takes its part out of the second."""
    link = t[first, second].T if adjoint else t[second, first]
    side, mirror, corner = c[second, first], c[first, second], c[second, second]
    update, threads = np.empty_like(corner), parallel.useful_threads(pool, 5 * len(corner) ** 3)

    def from_the_right(rows: slice) -> None:
        blas.triangular("trsm", t[first, first], side[rows], lower=True, adjoint=not adjoint, unit=False, right=True)
        # Subtracted in two halves, it leaves the corner's update as one product and the transpose of that.
        half = link[rows] @ c[first, first]
        half *= 0.5
        side[rows] -= half
        np.matmul(side[rows], link.T, out=update[rows])
        side[rows] -= half

    def from_the_left(columns: slice) -> None:
        blas.solve_triangular(t[second, second], side[:, columns], lower=True, adjoint=adjoint, unit=False)
        for rows in parallel.blocks(len(side)):
            mirror[columns, rows] = side[rows, columns].T

    def update_corner(rows: slice) -> None:
        columns = slice(rows.start, None) if adjoint else slice(0, rows.stop)
        corner[rows, columns] -= update[rows, columns]
        corner[rows, columns] -= update[columns, rows].T

    parallel.each(pool, parallel.shares(0, len(side), threads), from_the_right)
    parallel.each(pool, parallel.shares(0, len(mirror), threads), from_the_left)
    parallel.each(pool, parallel.blocks(len(corner)), update_corner)
