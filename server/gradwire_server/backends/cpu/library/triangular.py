"""Triangular solves, which the factorisations and the inverses are built from too."""

import functools

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import parallel, tiny
from gradwire_server.backends.cpu.library.parallel import BLOCK, MIN_FLOPS, PIECE
from gradwire_server.backends.cpu.pool import Pool

# Multiplying by a block's inverse may magnify rounding errors by at most this factor.
_MAX_GROWTH = 16
# With fewer right-hand sides than this, inverting a block costs more than it saves.
MIN_SIDES_TO_INVERT = 96


def substitute(pool: Pool, t: Array, b: Array, out: Array, *, lower: bool, adjoint: bool, unit: bool) -> None:
    """out ← t⁻¹ b or t⁻ᴴ b. Only one triangle of t is read, and with `unit` its diagonal is taken to be ones."""
    _, n, k = b.shape

    def solve(t: Array, b: Array, out: Array) -> None:
        out[...] = b
        solve_in_place(pool, t, out, lower=lower, adjoint=adjoint, unit=unit)

    parallel.in_pieces(pool, solve, t, b, out, elements=n * max(n, k), flops=n * n * k)


def solve_in_place(pool: Pool, t: Array, x: Array, *, lower: bool, adjoint: bool, unit: bool) -> None:
    """x ← t⁻¹ x or t⁻ᴴ x, for one piece of a batch."""
    _, n, k = x.shape
    if tiny.suits(t) and n * n * k <= 4096:
        solution = tiny.batch_last(x).copy()
        tiny.substitute(tiny.batch_last(t).copy(), solution, lower, adjoint, unit)
        tiny.batch_last(x)[...] = solution
    elif not unit and tiny.has_subnormal(t.diagonal(0, 1, 2)).any():
        for columns in parallel.blocks(k, PIECE):
            tiny.substitute(tiny.batch_last(t), tiny.batch_last(x[:, :, columns]), lower, adjoint, unit)
    elif k == 1:
        _solve_vectors(t, x, lower, adjoint, unit)
    elif n * n * k < MIN_FLOPS // 2:
        # Fortran sees the transposes: t has its other triangle there, and stands on the right.
        flags = b"R", b"U" if lower else b"L", b"C" if adjoint else b"N", b"U" if unit else b"N"
        blas.call_each("trsm", x, *flags, k, n, np.ones(1, x.dtype), t, n, x, k)
    else:
        for triangle, sides in zip(t, x, strict=True):
            _solve_large(pool, triangle, sides, lower, adjoint, unit)


def _solve_vectors(t: Array, x: Array, lower: bool, adjoint: bool, unit: bool) -> None:
    # Fortran sees tᵀ, and cannot conjugate it without transposing it, so x is conjugated instead.
    n, conjugate = t.shape[1], adjoint and t.dtype.kind == "c"
    if conjugate:
        np.conjugate(x, out=x)
    flags = b"U" if lower else b"L", b"N" if adjoint else b"T", b"U" if unit else b"N"
    blas.call_each("trsv", x, *flags, n, t, n, x, 1)
    if conjugate:
        np.conjugate(x, out=x)


def _solve_large(pool: Pool, t: Array, x: Array, lower: bool, adjoint: bool, unit: bool) -> None:
    n, k = x.shape
    diagonal = diagonal_blocks(pool, t, k, lower=lower, adjoint=adjoint, unit=unit)
    forward = lower != adjoint

    def solve(columns: slice) -> None:
        for rows, block in diagonal if forward else reversed(diagonal):
            block.divide(x[rows, columns])
            rest = slice(rows.stop, n) if forward else slice(0, rows.start)
            if rest.start < rest.stop:
                factors = t[rows, rest] if adjoint else t[rest, rows]
                blas.matmul(x[rest, columns], factors, x[rows, columns], adjoint, False, -1, 1)

    parallel.each(pool, parallel.shares(0, k, min(-(-k // 16), parallel.useful_threads(pool, n * n * k))), solve)


class DiagonalBlock:
    """A small triangle t that divides `sides` right-hand sides: x ← t⁻¹ x, or with `right`, x ← x t⁻¹.

    OpenBLAS multiplies by a triangle three or four times as fast as it solves with one. Multiplying by the inverse is
    backward stable only if t is well conditioned, so that is checked, and other triangles are solved with.
    """

    def __init__(
        self, t: Array, sides: int, *, lower: bool, adjoint: bool = False, unit: bool = False, right: bool = False
    ) -> None:
        inverse = _safe_inverse(t, lower, unit, adjoint != right) if sides >= MIN_SIDES_TO_INVERT else None
        routine, triangle = ("trsm", t) if inverse is None else ("trmm", inverse)
        self.divide = functools.partial(
            blas.triangular, routine, triangle, lower=lower, adjoint=adjoint, unit=unit, right=right
        )


def _safe_inverse(t: Array, lower: bool, unit: bool, transposed: bool) -> Array | None:
    n, info = len(t), np.zeros(1, np.int32)
    inverse = np.where(triangle_mask(n, lower), t, 0)
    if unit:
        np.fill_diagonal(inverse, 1)
    squares = _squares(inverse)
    blas.call("trtri", t.dtype, b"U" if lower else b"L", b"U" if unit else b"N", n, inverse, n, info)
    inverse_squares = _squares(inverse)
    if transposed:
        squares, inverse_squares = squares.T, inverse_squares.T
    # The residual of t⁻¹ b is about ε |t| |t⁻¹| |b|. Rounding errors add up as squares, and each row of b is taken to
    # be as large as that row of t, so that scaling the rows changes nothing. Overflow and underflow fail the test.
    rows = squares.sum(axis=1)
    growth = squares @ (inverse_squares @ rows) / rows
    return inverse if info[0] == 0 and growth.max() <= _MAX_GROWTH**2 else None


def _squares(a: Array) -> Array:
    return np.asarray(np.square(np.abs(a) if a.dtype.kind == "c" else a))


def diagonal_blocks(pool: Pool, t: Array, sides: int, **options: bool) -> list[tuple[slice, DiagonalBlock]]:
    """The blocks on a large triangle's diagonal, each with its place."""
    places, made = parallel.blocks(len(t)), {}

    def make(place: slice) -> None:
        made[place.start] = DiagonalBlock(t[place, place], sides, **options)

    parallel.each(pool, places, make)
    return [(place, made[place.start]) for place in places]


def divide_rows(t: Array, diagonal: list[tuple[slice, DiagonalBlock]], x: Array, *, lower: bool) -> None:
    """x ← x t⁻¹."""
    for columns, block in reversed(diagonal) if lower else diagonal:
        _eliminate(t, columns, block, x, lower)


def invert_rows(t: Array, diagonal: list[tuple[slice, DiagonalBlock]], out: Array, rows: slice, *, lower: bool) -> None:
    """Fill some rows of `out` with those of t⁻¹. This divides rows of the identity, and skips their zeros."""
    out[rows] = 0
    np.fill_diagonal(out[rows, rows], 1)
    for columns, block in reversed(diagonal) if lower else diagonal:
        first, last = (
            (max(rows.start, columns.start), rows.stop) if lower else (rows.start, min(rows.stop, columns.stop))
        )
        if first < last:
            _eliminate(t, columns, block, out[first:last], lower)


def _eliminate(t: Array, columns: slice, block: DiagonalBlock, x: Array, lower: bool) -> None:
    block.divide(x[:, columns])
    rest = slice(0, columns.start) if lower else slice(columns.stop, len(t))
    if rest.start < rest.stop:
        blas.matmul(x[:, rest], x[:, columns], t[columns, rest], False, False, -1, 1)


_LOWER = np.tri(2 * BLOCK, dtype=bool)
_UPPER = _LOWER.T.copy()


def triangle_mask(n: int, lower: bool) -> Array:
    """Marks a triangle, with its diagonal, of a matrix that is at most two blocks wide."""
    return (_LOWER if lower else _UPPER)[:n, :n]
