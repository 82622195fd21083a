"""Triangular solves, which the factorisations and the inverses are built from too."""

import array
import ctypes
import functools
from collections.abc import Callable

import numpy as np

from gradwire_graph.ops.factorisations import Substitute
from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.codegen import substitution
from gradwire_server.backends.cpu.codegen.processor import host_processor
from gradwire_server.backends.cpu.library import parallel, tiny
from gradwire_server.backends.cpu.library.parallel import BLOCK, MIN_FLOPS, PIECE
from gradwire_server.backends.cpu.pool import Pool

# Multiplying by a block's inverse may magnify rounding errors by at most this factor.
_MAX_GROWTH = 16
# With fewer right-hand sides than this, inverting a block costs more than it saves.
_MIN_SIDES_TO_INVERT = 256

Divider = Callable[[Array], None]
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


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
    if n <= substitution.MAX_ORDER:
        _solve_by_kernel(pool, Substitute(lower, adjoint, unit), t, x)
    elif not unit and tiny.has_subnormal(t):
        for columns in parallel.blocks(k, PIECE):
            tiny.substitute(tiny.batch_last(t), tiny.batch_last(x[:, :, columns]), lower, adjoint, unit)
    elif k == 1:
        _solve_vectors(t, x, lower, adjoint, unit)
    elif n * n * k < MIN_FLOPS // 2:
        # Fortran sees the transposes: t has its other triangle there, and stands on the right.
        flags = b"R", b"U" if lower else b"L", b"C" if adjoint else b"N", b"U" if unit else b"N"
        blas.call_each("trsm", x, *flags, k, n, blas.scalar(1, x.dtype), t, n, x, k)
    else:
        for triangle, sides in zip(t, x, strict=True):
            _solve_large(pool, triangle, sides, lower, adjoint, unit)


def _solve_by_kernel(pool: Pool, op: Substitute, t: Array, x: Array) -> None:
    """The columns that fill whole vectors are shared between threads, and the rest follow."""
    (count, n, k), processor = x.shape, host_processor()
    lanes = processor.vector_bytes // x.itemsize

    def solve(columns: range) -> None:
        kernel, first = substitution.address(processor, op, x.dtype, len(columns)), x[:, :, columns.start :].ctypes.data
        words = array.array("q", [count, n, len(columns), k, t.ctypes.data, first, first])
        _KERNEL(kernel)(words.buffer_info()[0])

    vectors = parallel.shares(0, k // lanes, parallel.useful_threads(pool, count * n * n * k))
    shares = [*[range(share.start * lanes, share.stop * lanes) for share in vectors], range(k - k % lanes, k)]
    parallel.each(pool if len(vectors) > 1 else Pool(1), list(filter(None, shares)), solve)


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
    triangle = BlockedTriangle(pool, t, k, lower=lower, adjoint=adjoint, unit=unit)
    threads = min(-(-k // 16), parallel.useful_threads(pool, n * n * k))
    parallel.each(pool, parallel.shares(0, k, threads), lambda columns: triangle.divide(x[:, columns]))


class BlockedTriangle:
    """A large triangle, ready to divide `sides` right-hand sides. Several threads may use it at once.

    Here T stands for t, or with `adjoint` for tᴴ.
    """

    def __init__(
        self,
        pool: Pool,
        t: Array,
        sides: int,
        *,
        lower: bool,
        adjoint: bool = False,
        unit: bool = False,
        right: bool = False,
    ) -> None:
        self._t, self._adjoint, self._right = t, adjoint, right
        self._forward = (lower != adjoint) != right
        self._places = parallel.blocks(len(t))[:: 1 if self._forward else -1]
        self._dividers: dict[int, Divider] = {}

        def prepare(place: slice) -> None:
            self._dividers[place.start] = divider(
                t[place, place], sides, lower=lower, adjoint=adjoint, unit=unit, right=right
            )

        parallel.each(pool, self._places, prepare)

    def divide(self, x: Array) -> None:
        """x ← T⁻¹ x, or with `right`, x ← x T⁻¹."""
        for place in self._places:
            self._eliminate(place, x)

    def invert_rows(self, out: Array, rows: slice) -> None:
        """Fill some rows of `out` with those of T⁻¹, which must be upper triangular and stand on the right."""
        out[rows] = 0
        np.fill_diagonal(out[rows, rows], 1)
        for place in self._places:
            if rows.start < place.stop:  # later rows are still zero in these columns
                self._eliminate(place, out[rows.start : min(rows.stop, place.stop)])

    def invert_columns(self, out: Array, columns: slice) -> None:
        """As `invert_rows`, for a T that stands on the left. Blocks below the diagonal are left unspecified."""
        out[: columns.stop + BLOCK, columns] = 0
        np.fill_diagonal(out[columns, columns], 1)
        for place in self._places:
            if place.start < columns.stop:
                self._eliminate(place, out[:, max(columns.start, place.start) : columns.stop])

    def _eliminate(self, place: slice, x: Array) -> None:
        """Solve for one block of unknowns, and subtract their part from the equations that remain."""
        solved = x[:, place] if self._right else x[place]
        self._dividers[place.start](solved)
        rest = slice(place.stop, len(self._t)) if self._forward else slice(0, place.start)
        if rest.start == rest.stop:
            return
        factors = self._t[place, rest] if self._adjoint != self._right else self._t[rest, place]
        if self._right:
            blas.matmul(x[:, rest], solved, factors, False, self._adjoint, -1, 1)
        else:
            blas.matmul(x[rest], factors, solved, self._adjoint, False, -1, 1)


def divider(
    t: Array, sides: int, *, lower: bool, adjoint: bool = False, unit: bool = False, right: bool = False
) -> Divider:
    """A function that does what `BlockedTriangle.divide` does, for a triangle of one block.

    OpenBLAS multiplies by a triangle three or four times as fast as it solves with one. Multiplying by the inverse is
    backward stable only if t is well conditioned, so that is checked, and other triangles are solved with.
    """
    inverse = _safe_inverse(t, lower, unit, adjoint != right) if sides >= _MIN_SIDES_TO_INVERT else None
    routine, triangle = ("trsm", t) if inverse is None else ("trmm", inverse)
    return functools.partial(blas.triangular, routine, triangle, lower=lower, adjoint=adjoint, unit=unit, right=right)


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


_LOWER = np.tri(3 * BLOCK, dtype=bool)
_UPPER = _LOWER.T.copy()


def triangle_mask(n: int, lower: bool) -> Array:
    """Marks a triangle, with its diagonal, of a matrix that is at most three blocks wide."""
    return (_LOWER if lower else _UPPER)[:n, :n]
