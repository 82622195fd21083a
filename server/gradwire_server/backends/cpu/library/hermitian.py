"""Cholesky's factorisation, and the inverse that follows from it."""

from functools import partial

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import parallel, tiny, triangular
from gradwire_server.backends.cpu.library.parallel import BLOCK
from gradwire_server.backends.cpu.library.triangular import DiagonalBlock, triangle_mask
from gradwire_server.backends.cpu.pool import Pool

# Up to this order LAPACK takes the whole matrix.
MAX_UNBLOCKED = 2 * BLOCK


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
    elif n <= MAX_UNBLOCKED:
        factor[...] = _factorise_small(a)
    else:
        _BlockedCholesky(a[0], factor[0]).run(pool)

    # NaN or inf anywhere in the triangle spoils a pivot, so the input is searched only when a pivot is bad.
    pivots = factor.diagonal(0, 1, 2).real
    good = (pivots > 0) & np.isfinite(pivots) & np.isfinite(a.diagonal(0, 1, 2))
    faults[...] = 0
    if not good.all():
        failed = ~good.all(axis=1)
        np.copyto(faults, good.argmin(axis=1) + 1, where=failed & _has_finite_triangle(a))
        factor[failed] = np.nan


def _factorise_small(a: Array) -> Array:
    """The factors of a stack. The first minor that is not positive leaves a pivot that is not."""
    count, n, _ = a.shape
    # OpenBLAS is almost twice as fast on Fortran's lower triangle as on its upper, which repays two transposes.
    by_columns = np.zeros(a.shape, a.dtype)
    np.copyto(by_columns, a.swapaxes(1, 2), where=triangle_mask(n, lower=False))
    infos = np.zeros((count, 1), np.int32)
    blas.call_each("potrf", by_columns, b"L", n, by_columns, n, infos)
    if infos.any():
        items = np.flatnonzero(infos)
        by_columns[items, infos[items, 0] - 1, infos[items, 0] - 1] = np.nan
    return by_columns.swapaxes(1, 2)


def _has_finite_triangle(a: Array) -> Array:
    finite = np.ones(len(a), bool)
    for rows in parallel.blocks(a.shape[1]):
        finite &= ~np.tril(~np.isfinite(a[:, rows]), rows.start).any(axis=(1, 2))
    return finite


class _BlockedCholesky:
    """The left-looking algorithm: each column of blocks is brought up to date at once, and is then factorised."""

    def __init__(self, a: Array, factor: Array) -> None:
        self._a, self._factor = a, factor
        self._diagonal: dict[int, DiagonalBlock] = {}

    def run(self, pool: Pool) -> None:
        n = len(self._a)
        places, threads = parallel.blocks(n), parallel.useful_threads(pool, n**3 // 6)
        # Resource i is the ith row of blocks, left of the diagonal. Resource ~i is its block on the diagonal.
        graph = parallel.TaskGraph()
        for j, columns in enumerate(places):
            graph.add(partial(self._factorise_diagonal, columns), reads=[j], writes=[~j])
            groups = [range(share.start, share.stop) for share in parallel.shares(j + 1, len(places), threads)]
            spans = [slice(places[group[0]].start, places[group[-1]].stop) for group in groups]
            for group, rows in zip(groups, spans, strict=True):
                graph.add(partial(self._update, rows, columns), reads=[j], writes=group)
                graph.add(partial(self._divide, rows, columns), reads=[~j], writes=group)
        graph.run(pool, threads)

    def _factorise_diagonal(self, place: slice) -> None:
        block = self._factor[place, place]
        block[...] = self._a[place, place]
        if place.start:
            blas.gram(block, self._factor[place, : place.start], False, -1, 1)
        block[...] = _factorise_small(block[None])[0]
        below = len(self._a) - place.stop
        self._diagonal[place.start] = DiagonalBlock(block, below, lower=True, adjoint=True, right=True)
        self._factor[place, place.stop :] = 0

    def _update(self, rows: slice, columns: slice) -> None:
        factor, done = self._factor, slice(columns.start)
        factor[rows, columns] = self._a[rows, columns]
        if columns.start:
            blas.matmul(factor[rows, columns], factor[rows, done], factor[columns, done], False, True, -1, 1)

    def _divide(self, rows: slice, columns: slice) -> None:
        self._diagonal[columns.start].divide(self._factor[rows, columns])


def cholesky_inverse(pool: Pool, factor: Array, out: Array) -> None:
    """out ← (L Lᴴ)⁻¹, exactly Hermitian."""
    n = factor.shape[1]
    parallel.in_pieces(pool, partial(_invert, pool), factor, out, elements=n * n, flops=n**3)


def _invert(pool: Pool, factor: Array, out: Array) -> None:
    count, n, _ = factor.shape
    if n > MAX_UNBLOCKED:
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
        if infos.any():
            out[infos[:, 0] != 0] = np.nan
    _mirror_lower(out)


def _invert_large(pool: Pool, factor: Array, out: Array) -> None:
    """Put W = L⁻¹ in the lower triangle of `out`, then Wᴴ W in the upper one, and then mirror that."""
    n = len(factor)
    diagonal = triangular.diagonal_blocks(pool, factor, n, lower=True, right=True)
    # A row costs the square of its length, and a little more for the blocks that it only partly fills.
    shares = parallel.weighted_shares((np.arange(n) + BLOCK) ** 2, parallel.useful_threads(pool, n**3 // 3))
    parallel.each(pool, shares, partial(triangular.invert_rows, factor, diagonal, out, lower=True))
    diagonal.clear()
    corners: dict[int, Array] = {}  # the blocks on the diagonal, whose places W still needs

    def multiply(place: slice) -> None:
        start, width = place.start, place.stop - place.start
        corners[start] = np.zeros((width, width), out.dtype)
        blas.gram(corners[start], out[start:, place], True, 1, 0)
        _mirror_lower(corners[start][None])
        if start:
            blas.matmul(out[:start, place], out[start:, :start], out[start:, place], True, False, 1, 0)

    def mirror(place: slice) -> None:
        out[place, place] = corners[place.start]
        for before in parallel.blocks(place.start):
            # The copy is compact, so that reading it across stays in cache.
            out[place, before] = np.conjugate(out[before, place]).T

    places = parallel.blocks(n)
    parallel.each(pool, sorted(places, key=lambda place: -place.stop * (n - place.start)), multiply)
    parallel.each(pool, places[::-1], mirror)


def _mirror_lower(stack: Array) -> None:
    n = stack.shape[1]
    np.copyto(stack, np.conjugate(stack).swapaxes(1, 2), where=~triangle_mask(n, lower=True))
    if stack.dtype.kind == "c":
        stack.imag[:, range(n), range(n)] = 0
