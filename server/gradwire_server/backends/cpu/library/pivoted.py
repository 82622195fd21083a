"""LU with partial pivoting, and the solve and the inverse that follow from it."""

from functools import partial

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.library import parallel, tiny, triangular
from gradwire_server.backends.cpu.library.parallel import BLOCK, PIECE
from gradwire_server.backends.cpu.library.triangular import BlockedTriangle, Divider
from gradwire_server.backends.cpu.pool import Pool

# Up to these orders LAPACK takes the whole matrix.
_MAX_UNBLOCKED = 3 * BLOCK
_MAX_UNBLOCKED_INVERSE = 2 * BLOCK


def lu(pool: Pool, a: Array, packed: Array, order: Array, sign: Array, faults: Array) -> None:
    """Factorise a[order] as L U, and pack both into one matrix without the ones on the diagonal of L.

    The sign is the permutation's. A fault is one more than the index of the first zero pivot, or 0. If a matrix holds
    NaN or inf then its factors are all NaN, which is no fault.
    """
    n = a.shape[1]
    parallel.in_pieces(pool, partial(_factorise, pool), a, packed, order, sign, faults, elements=n * n, flops=n**3)


def _factorise(pool: Pool, a: Array, packed: Array, order: Array, sign: Array, faults: Array) -> None:
    n = a.shape[1]
    if n > _MAX_UNBLOCKED:
        swaps = _BlockedLu(a[0], packed[0], order[0]).run(pool)[None]
    else:
        swaps = _factorise_tiny(a, packed) if tiny.suits(a) else _factorise_panels(a, packed)
        order[...] = _order_after(swaps, n)
        finite = np.isfinite(a)
        if np.count_nonzero(finite) < finite.size:
            packed[~finite.all(axis=(1, 2))] = np.nan

    sign.fill(1)
    sign[np.logical_xor.reduce(swaps != np.arange(1, n + 1), axis=1)] = -1
    faults.fill(0)
    pivots = packed.diagonal(0, 1, 2)
    if np.count_nonzero(pivots) < pivots.size:
        zero = pivots == 0
        np.copyto(faults, zero.argmax(axis=1) + 1, where=zero.any(axis=1))


def _factorise_tiny(a: Array, packed: Array) -> Array:
    work = tiny.batch_last(a).copy()
    swaps = tiny.lu(work)
    tiny.batch_last(packed)[...] = work
    return np.add(swaps.T, 1, order="C")


def _factorise_panels(a: Array, packed: Array) -> Array:
    """Factorise square or tall matrices, perhaps in place. Return the row swapped with each row, counting from 1."""
    count, m, n = a.shape
    by_columns, swaps = np.empty((count, n, m), a.dtype), np.empty((count, n), np.int32)
    _copy_transposed(by_columns.swapaxes(1, 2), a)
    blas.call_each("getrf", by_columns, m, n, by_columns, m, swaps, np.empty(1, np.int32))
    if tiny.has_subnormal(by_columns):
        return _factorise_tiny(a, packed)
    _copy_transposed(packed, by_columns.swapaxes(1, 2))
    return swaps


def _copy_transposed(target: Array, source: Array) -> None:
    """Copy between the two layouts, a few rows at a time so that what is read across stays in cache."""
    for start in range(0, source.shape[1], 64):
        target[:, start : start + 64] = source[:, start : start + 64]


def _order_after(swaps: Array, m: int) -> Array:
    """Where each of m rows comes from, once they have been swapped."""
    count, n = swaps.shape
    order = np.empty((count, m))  # LAPACK swaps only floats, but doubles hold row numbers exactly
    order[...] = np.arange(m)
    if count > 2 * n:
        for row in range(min(n, m - 1)):
            tiny.swap_rows(order.T, row, swaps[:, row] - 1, np.arange(count))
    else:
        blas.call_each("laswp", order, 1, order, m, 1, n, swaps, 1)
    return order


class _BlockedLu:
    """The right-looking algorithm: each panel, a column of blocks, is factorised and then updates all later columns.

    The next panel is updated first and by itself, so that one thread can factorise it while the others update the rest.
    """

    def __init__(self, a: Array, packed: Array, order: Array) -> None:
        self._a, self._packed, self._order = a, packed, order
        self._swaps, self._finite = np.arange(1, len(a) + 1), True
        self._moves: dict[int, tuple[Array, Array]] = {}  # where each panel's pivoting moves rows to, and from
        self._dividers: dict[int, Divider] = {}

    def run(self, pool: Pool) -> Array:
        """Return the row swapped with each row, counting from 1."""
        n = len(self._a)
        places, threads = parallel.blocks(n), parallel.useful_threads(pool, n**3 // 3)
        self._order[...] = np.arange(n)
        parallel.each(pool, places, self._copy)
        if not self._finite:
            self._packed.fill(np.nan)
            return self._swaps

        graph = parallel.TaskGraph()  # resource j is the jth panel
        graph.add(partial(self._factorise, places[0]), writes=[0])
        for j, panel in enumerate(places[:-1]):
            graph.add(partial(self._update, panel, places[j + 1]), reads=[j], writes=[j + 1])
            graph.add(partial(self._factorise, places[j + 1]), writes=[j + 1])
            for share in parallel.shares(j + 2, len(places), threads):
                columns = slice(places[share.start].start, places[share.stop - 1].stop)
                graph.add(partial(self._update, panel, columns), reads=[j], writes=range(share.start, share.stop))
        graph.run(pool, threads)
        parallel.each(pool, places[:-1], self._apply_later_moves)
        return self._swaps

    def _copy(self, rows: slice) -> None:
        self._packed[rows] = self._a[rows]
        if not np.isfinite(self._packed[rows]).all():
            self._finite = False

    def _factorise(self, panel: slice) -> None:
        start, stack = panel.start, self._packed[None, panel.start :, panel]
        swaps = _factorise_panels(stack, stack)
        self._swaps[panel], order = start + swaps[0], _order_after(swaps, stack.shape[1])[0]
        moved = np.flatnonzero(order != np.arange(len(order)))
        targets, sources = self._moves[start] = start + moved, start + order[moved].astype(np.intp)
        self._order[targets] = self._order[sources]
        beyond = len(self._a) - panel.stop
        self._dividers[start] = triangular.divider(self._packed[panel, panel], beyond, lower=True, unit=True)

    def _update(self, panel: slice, columns: slice) -> None:
        packed, below = self._packed, slice(panel.stop, None)
        targets, sources = self._moves[panel.start]
        packed[targets, columns] = packed[sources, columns]
        self._dividers[panel.start](packed[panel, columns])
        blas.matmul(packed[below, columns], packed[below, panel], packed[panel, columns], False, False, -1, 1)

    def _apply_later_moves(self, panel: slice) -> None:
        order = np.arange(len(self._a))
        for start in range(panel.stop, len(order), BLOCK):
            targets, sources = self._moves[start]
            order[targets] = order[sources]
        moved = np.flatnonzero(order != np.arange(len(order)))
        self._packed[moved, panel] = self._packed[order[moved], panel]


def lu_solve(pool: Pool, packed: Array, order: Array, b: Array, out: Array, *, adjoint: bool) -> None:
    """out ← a⁻¹ b or a⁻ᴴ b."""
    _, n, k = b.shape
    solve = partial(_solve_adjoint if adjoint else _solve, pool)
    parallel.in_pieces(pool, solve, packed, order, b, out, elements=n * max(n, k), flops=2 * n * n * k)


def _solve(pool: Pool, packed: Array, order: Array, b: Array, out: Array) -> None:
    # In any mode but "raise", NumPy writes straight to the output.
    b.reshape(-1, b.shape[2]).take(_rows_of_stack(order), axis=0, out=out, mode="clip")
    triangular.solve_in_place(pool, packed, out, lower=True, adjoint=False, unit=True)
    triangular.solve_in_place(pool, packed, out, lower=False, adjoint=False, unit=False)


def _solve_adjoint(pool: Pool, packed: Array, order: Array, b: Array, out: Array) -> None:
    out[...] = b
    triangular.solve_in_place(pool, packed, out, lower=False, adjoint=True, unit=False)
    triangular.solve_in_place(pool, packed, out, lower=True, adjoint=True, unit=True)
    rows, targets = out.reshape(-1, out.shape[2]), _rows_of_stack(order).ravel()
    for columns in parallel.blocks(rows.shape[1], max(1, PIECE // len(rows))):
        rows[targets, columns] = rows[:, columns].copy()


def _rows_of_stack(order: Array) -> Array:
    """Number the rows through the whole stack, rather than within each matrix."""
    if len(order) == 1:
        return order
    return np.asarray(order + np.arange(0, order.size, order.shape[1])[:, None])


def lu_inverse(pool: Pool, packed: Array, order: Array, out: Array) -> None:
    """out ← a⁻¹."""
    n = packed.shape[1]
    parallel.in_pieces(pool, partial(_invert, pool), packed, order, out, elements=n * n, flops=2 * n**3)


def _invert(pool: Pool, packed: Array, order: Array, out: Array) -> None:
    count, n, _ = packed.shape
    if n > _MAX_UNBLOCKED_INVERSE:
        _invert_large(pool, packed[0], order[0], out[0])
    elif tiny.suits(packed):
        triangles = tiny.batch_last(packed).copy()
        inverse = (order.T[:, None] == np.arange(n)[:, None]).astype(out.dtype, order="C")
        tiny.substitute(triangles, inverse, lower=True, adjoint=False, unit=True)
        tiny.substitute(triangles, inverse, lower=False, adjoint=False, unit=False)
        tiny.batch_last(out)[...] = inverse
    else:
        by_columns, infos = packed.swapaxes(1, 2).copy(), np.zeros((count, 1), np.int32)
        no_swaps, work = np.arange(1, n + 1, dtype=np.int32), np.empty(n * n, out.dtype)
        blas.call_each("getri", by_columns, n, by_columns, n, no_swaps, work, len(work), infos)
        out[np.arange(count)[:, None], :, order] = by_columns
        if np.count_nonzero(infos):
            out[infos[:, 0] != 0] = np.nan


def _invert_large(pool: Pool, packed: Array, order: Array, out: Array) -> None:
    """The inverse is U⁻¹ L⁻¹ with its columns reordered. Each thread takes some rows through all three steps."""
    n = len(packed)
    upper = BlockedTriangle(pool, packed, n // 2, lower=False, right=True)
    lower = BlockedTriangle(pool, packed, n, lower=True, unit=True, right=True)
    sources = np.argsort(order)

    def invert(rows: slice) -> None:
        upper.invert_rows(out, rows)
        lower.divide(out[rows])
        for few in parallel.blocks(rows.stop - rows.start, max(1, PIECE // (2 * n))):
            out[rows][few] = out[rows][few].take(sources, axis=1, mode="clip")

    costs = np.arange(n, 0, -1) ** 2 + n * n
    parallel.each(pool, parallel.weighted_shares(costs, parallel.useful_threads(pool, n**3)), invert)
