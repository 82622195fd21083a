"""Cholesky's factorisation, and the inverse that follows from it."""

from functools import partial

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import parallel, tiny, triangular
from gradwire_server.backends.cpu.library.parallel import BLOCK
from gradwire_server.backends.cpu.library.triangular import BlockedTriangle, Divider, triangle_mask
from gradwire_server.backends.cpu.pool import Pool

# Up to these orders LAPACK takes the whole matrix.
_MAX_UNBLOCKED = 3 * BLOCK
_MAX_UNBLOCKED_INVERSE = 2 * BLOCK


def cholesky(pool: Pool, a: Array, factor: Array, faults: Array) -> None:
    """Factorise the lower triangle of a as L Lᴴ.

    A fault is the order of the first leading minor that is not positive, or 0. The factor is all NaN if there is a
    fault, and also if the triangle holds NaN or inf, which is no fault.
    """
    n = a.shape[1]
    parallel.in_pieces(pool, partial(_factorise, pool), a, factor, faults, elements=n * n, flops=n**3)


def _factorise(pool: Pool, a: Array, factor: Array, faults: Array) -> None:
    n = a.shape[1]
    if tiny.suits(a):
        work = tiny.batch_last(a).copy()
        tiny.cholesky(work)
        tiny.batch_last(factor)[...] = work
    elif n <= _MAX_UNBLOCKED:
        factor[...] = _factorise_small(a)
    else:
        _BlockedCholesky(a[0], factor[0]).run(pool)

    # NaN or inf anywhere in the triangle spoils a pivot, so the input is searched only when a pivot is bad.
    pivots = factor.diagonal(0, 1, 2).real
    bad = ~(np.isfinite(a.diagonal(0, 1, 2)) & (pivots > 0))
    faults.fill(0)
    if np.count_nonzero(bad):
        failed = bad.any(axis=1)
        np.copyto(faults, bad.argmax(axis=1) + 1, where=failed & _has_finite_triangle(a))
        factor[failed] = np.nan


def _factorise_small(a: Array) -> Array:
    """The factors of a stack. The first minor that is not positive leaves a pivot that is not."""
    count, n, _ = a.shape
    # OpenBLAS is almost twice as fast on Fortran's lower triangle as on its upper, which repays two transposes.
    by_columns = np.zeros(a.shape, a.dtype)
    np.copyto(by_columns, a.swapaxes(1, 2), where=triangle_mask(n, lower=False))
    infos = np.zeros((count, 1), np.int32)
    blas.call_each("potrf", by_columns, b"L", n, by_columns, n, infos)
    if np.count_nonzero(infos):
        items = np.flatnonzero(infos)
        by_columns[items, infos[items, 0] - 1, infos[items, 0] - 1] = np.nan
    return by_columns.swapaxes(1, 2)


def _has_finite_triangle(a: Array) -> Array:
    finite = np.ones(len(a), bool)
    for rows in parallel.blocks(a.shape[1]):
        finite &= ~np.tril(~np.isfinite(a[:, rows]), rows.start).any(axis=(1, 2))
    return finite


class _BlockedCholesky:
    """The right-looking algorithm: each column of blocks is factorised, and then updates the triangle to its right.

    The next block on the diagonal is updated first, so that one thread can factorise it while the others go on.
    """

    def __init__(self, a: Array, factor: Array) -> None:
        self._a, self._factor = a, factor
        self._dividers: dict[int, Divider] = {}

    def run(self, pool: Pool) -> None:
        n = len(self._a)
        places, threads = parallel.blocks(n), parallel.useful_threads(pool, n**3 // 6)
        parallel.each(pool, places, self._copy)
        # Resource i is what remains to be factorised of the ith row of blocks, and (j, i) is a block of the factor.
        graph = parallel.TaskGraph()
        graph.add(partial(self._factorise, places[0]), writes=[(0, 0)])
        for j, columns in enumerate(places[:-1]):
            later = range(j + 2, len(places))
            groups = [later[share] for share in parallel.weighted_shares(np.array(later) - j, threads)]
            for group in [range(j + 1, j + 2), *groups]:
                rows = slice(places[group[0]].start, places[group[-1]].stop)
                graph.add(partial(self._divide, rows, columns), reads=[(j, j), *group], writes=[(j, i) for i in group])
                finished = [(j, i) for i in range(j + 1, group.stop)]
                graph.add(partial(self._update, rows, columns), reads=finished, writes=group)
                if group.start == j + 1:
                    graph.add(partial(self._factorise, rows), reads=group, writes=[(j + 1, j + 1)])
        graph.run(pool, threads)

    def _copy(self, rows: slice) -> None:
        self._factor[rows, : rows.stop] = self._a[rows, : rows.stop]
        self._factor[rows, rows.stop :] = 0

    def _factorise(self, place: slice) -> None:
        block, below = self._factor[place, place], len(self._a) - place.stop
        block[...] = _factorise_small(block[None])[0]
        self._dividers[place.start] = triangular.divider(block, below, lower=True, adjoint=True, right=True)

    def _divide(self, rows: slice, columns: slice) -> None:
        self._dividers[columns.start](self._factor[rows, columns])

    def _update(self, rows: slice, columns: slice) -> None:
        factor, between = self._factor, slice(columns.stop, rows.start)
        blas.gram(factor[rows, rows], factor[rows, columns], -1, 1)
        if between.start < between.stop:
            blas.matmul(factor[rows, between], factor[rows, columns], factor[between, columns], False, True, -1, 1)


def cholesky_inverse(pool: Pool, factor: Array, out: Array) -> None:
    """out ← (L Lᴴ)⁻¹, exactly Hermitian."""
    n = factor.shape[1]
    parallel.in_pieces(pool, partial(_invert, pool), factor, out, elements=n * n, flops=n**3)


def _invert(pool: Pool, factor: Array, out: Array) -> None:
    count, n, _ = factor.shape
    if n > _MAX_UNBLOCKED_INVERSE:
        _invert_large(pool, factor[0], out[0])
        return
    if tiny.suits(factor):
        triangles, inverse = tiny.batch_last(factor).copy(), np.zeros((n, n, count), out.dtype)
        inverse[range(n), range(n)] = 1
        tiny.substitute(triangles, inverse, lower=True, adjoint=False, unit=False)
        tiny.substitute(triangles, inverse, lower=True, adjoint=True, unit=False)
        tiny.batch_last(out)[...] = inverse
    else:
        out[...] = factor
        infos = np.zeros((count, 1), np.int32)
        blas.call_each("potri", out, b"U", n, out, n, infos)  # Fortran sees the transpose
        if np.count_nonzero(infos):
            out[infos[:, 0] != 0] = np.nan
    _mirror_lower(out)


def _invert_large(pool: Pool, factor: Array, out: Array) -> None:
    """Put V = L⁻ᴴ in the upper triangle of `out`, then V Vᴴ in the lower one, and then mirror that."""
    n = len(factor)
    # Solving Lᴴ V = I, rather than V Lᴴ = I, is what keeps the inverse's residual small.
    triangle = BlockedTriangle(pool, factor, n // 2, lower=True, adjoint=True)
    # A column costs the square of its length, and a little more for the blocks that it only partly fills.
    costs = (np.arange(n) + BLOCK) ** 2
    shares = parallel.weighted_shares(costs, parallel.useful_threads(pool, n**3 // 3))
    parallel.each(pool, shares, partial(triangle.invert_columns, out))
    corners: dict[int, Array] = {}  # the blocks on the diagonal, whose places V still needs

    def multiply(place: slice) -> None:
        start, width = place.start, place.stop - place.start
        corners[start] = np.zeros((width, width), out.dtype)
        blas.gram(corners[start], out[place, start:], 1, 0)
        _mirror_lower(corners[start][None])
        if start:
            blas.matmul(out[place, :start], out[place, start:], out[:start, start:], False, True, 1, 0)

    def mirror(place: slice) -> None:
        out[place, place] = corners[place.start]
        for other in places[place.start // BLOCK + 1 :]:
            out[place, other] = parallel.transposed(out[other, place]).conj()

    places = parallel.blocks(n)
    parallel.each(pool, sorted(places, key=lambda place: -place.stop * (n - place.start)), multiply)
    parallel.each(pool, places, mirror)


def _mirror_lower(stack: Array) -> None:
    n = stack.shape[1]
    np.copyto(stack, np.conjugate(stack).swapaxes(1, 2), where=~triangle_mask(n, lower=True))
    if stack.dtype.kind == "c":
        stack.imag[:, range(n), range(n)] = 0
