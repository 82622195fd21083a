"""The formulas' primitives on NumPy and BLAS. A large matrix is cut into tiles for the pool."""

import itertools
from collections.abc import Callable

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu import blas, factorisations
from gradwire_server.backends.cpu.pool import Pool

# Less than this is not worth another thread's waking, nor a call to BLAS for each matrix.
_MIN_TILE_FLOPS = 1 << 22
_MIN_TILE_CELLS = 1 << 16
# Triangles are cut into tiles of this side, to leave out those that are zero.
_TRIANGLE_TILE = 256
_COPY_TILE = 128


class CpuPrimitives:
    xp = np

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def cast(self, a: Array, dtype: DType) -> Array:
        return a.astype(dtype, copy=False)

    def matmul(
        self,
        a: Array,
        b: Array,
        *,
        adjoint_a: bool = False,
        adjoint_b: bool = False,
        alpha: float = 1.0,
        add_to: Array | None = None,
        upper: bool = False,
    ) -> Array:
        count, (m, k) = len(a), a.shape[:0:-1] if adjoint_a else a.shape[1:]
        n = b.shape[1 if adjoint_b else 2]
        if 2 * m * n * k < _MIN_TILE_FLOPS:
            product = (_adjoint(a) if adjoint_a else a) @ (_adjoint(b) if adjoint_b else b)
            if add_to is not None:
                self.add(add_to, product, alpha)
                return add_to
            return product if alpha == 1 else np.multiply(product, alpha, out=product)

        a, b = _by_rows(a), _by_rows(b)
        c = np.empty((count, m, n), a.dtype) if add_to is None else add_to
        # Only in a·bᴴ do both triangles cut the sum at its start.
        skip = upper and adjoint_b and not adjoint_a and add_to is not None
        down, across = (-(-side // _TRIANGLE_TILE) for side in (m, n)) if skip else self._grid(m, n, k)

        def multiply(first: int, last: int) -> None:
            for tile, item in itertools.product(range(first, last), range(count)):
                i, j = divmod(tile, across)
                rows, columns = _part(m, i, down), _part(n, j, across)
                depth = slice(max(rows.start, columns.start) if skip else 0, k)
                left = a[item, depth, rows] if adjoint_a else a[item, rows, depth]
                right = b[item, columns, depth] if adjoint_b else b[item, depth, columns]
                blas.matmul(c[item, rows, columns], left, right, adjoint_a, adjoint_b, alpha, add_to is not None)

        self._pool.split(down * across, 1, multiply)
        return c

    def add(self, target: Array, values: Array, alpha: float = 1.0) -> None:
        def add_rows(rows: slice) -> None:
            if alpha == -1:
                target[:, rows] -= values[:, rows]
            else:
                target[:, rows] += values[:, rows] if alpha == 1 else alpha * values[:, rows]

        self._by_panels(target, add_rows)

    def divide_by_adjoint(self, b: Array, r: Array, *, lower: bool = False) -> None:
        count, m, k = b.shape
        if count > k and m * k <= 256:
            _substitute(b, r)
            return
        r = _by_rows(r)
        panels = -(-2 * m // _TRIANGLE_TILE) if lower else self._tiles(m * k * k)

        def solve(first: int, last: int) -> None:
            for panel, item in itertools.product(range(first, last), range(count)):
                rows = _part(m, panels - 1 - panel, panels)  # the longest first
                width = rows.stop if lower else k
                blas.divide_by_adjoint(b[item, rows, :width], r[item, :width, :width])

        self._pool.split(panels, 1, solve)

    def triu(self, a: Array) -> Array:
        upper = np.empty(a.shape, a.dtype)

        def keep_upper(rows: slice) -> None:
            upper[:, rows, : rows.start] = 0
            upper[:, rows, rows] = np.triu(a[:, rows, rows])
            upper[:, rows, rows.stop :] = a[:, rows, rows.stop :]

        self._by_panels(a, keep_upper)
        return upper

    def skew_lower(self, p: Array) -> Array:
        n = np.empty(p.shape, p.dtype)

        def skew(rows: slice) -> None:
            before = slice(rows.start)
            # The copy is compact, so that reading it across does not fall on one cache set.
            np.subtract(p[:, rows, before], _adjoint(p[:, before, rows].copy()), out=n[:, rows, before])
            n[:, rows, rows] = np.tril(p[:, rows, rows] - _adjoint(p[:, rows, rows]), -1)
            n[:, rows, rows.stop :] = 0

        self._by_panels(p, skew)
        if p.dtype.kind == "c":
            np.einsum("bii->bi", n.imag)[...] = p.diagonal(0, 1, 2).imag
        return n

    def qr(self, a: Array, *, complete: bool = False) -> tuple[Array, Array]:
        q, r = np.linalg.qr(a, "complete") if complete else np.linalg.qr(a)
        return q, r

    def lu(self, a: Array) -> tuple[Array, Array, Array]:
        packed, order, odd = factorisations.lu(a)
        return packed if packed.flags.c_contiguous else self.copy(packed), order, odd

    def cholesky(self, a: Array) -> tuple[Array, Array]:
        factor = self.copy(a)
        faults = factorisations.cholesky(factor)

        def clear_upper(rows: slice) -> None:
            factor[:, rows, rows] = np.tril(factor[:, rows, rows])
            factor[:, rows, rows.stop :] = 0

        self._by_panels(factor, clear_upper)
        return factor, faults

    def solve_triangular(self, t: Array, b: Array, *, lower: bool, adjoint: bool = False, unit: bool = False) -> Array:
        t, x, (_, n, k) = _by_rows(t), self.copy(b), b.shape
        panels = min(k, self._tiles(n * n * k))

        def solve(first: int, last: int) -> None:
            with np.errstate(all="ignore"):
                for panel in range(first, last):
                    factorisations.solve_triangular(t, x[:, :, _part(k, panel, panels)], lower, adjoint, unit)

        self._pool.split(panels, 1, solve)
        return x

    def copy(self, a: Array) -> Array:
        out = np.empty(a.shape, a.dtype)
        if a.ndim < 2 or min(a.shape[-2:]) < _COPY_TILE or abs(a.strides[-1]) <= a.itemsize:
            self._in_slabs(out, np.copyto, a)
            return out

        def transpose(first: int, last: int) -> None:
            # In tiles, so that what is read across stays in cache.
            for start in range(0, a.shape[-1], _COPY_TILE):
                tile = ..., slice(first, last), slice(start, start + _COPY_TILE)
                out[tile] = a[tile]

        self._pool.split(a.shape[-2], _COPY_TILE, transpose)
        return out

    def elementwise(self, function: str, *arrays: Array) -> Array:
        apply = getattr(np, function)
        if function in ("real", "imag") or max(a.size for a in arrays) < _MIN_TILE_CELLS:
            return np.asarray(apply(*arrays))
        dtype = apply(*[np.empty(0, a.dtype) for a in arrays]).dtype
        out = np.empty(np.broadcast_shapes(*[a.shape for a in arrays]), dtype)
        self._in_slabs(out, _select if function == "where" else lambda out, *parts: apply(*parts, out=out), *arrays)
        return out

    def reduce(self, function: str, a: Array, axes: tuple[int, ...]) -> Array:
        # Across rows NumPy adds one after another, which in single precision would lose a long sum's digits.
        dtype = dtypes.compute_dtype(a.dtype, dtypes.FLOAT64) if a.dtype in dtypes.INEXACT else a.dtype
        options = {"dtype": dtype} if function in ("sum", "prod") else {}
        return np.asarray(getattr(np, function)(a, axis=axes, keepdims=True, **options), a.dtype)

    def _in_slabs(self, out: Array, fill: Callable[..., object], *arrays: Array) -> None:
        """Has the pool call fill(out, *arrays) on matching parts."""
        if out.size < 2 * _MIN_TILE_CELLS:
            fill(out, *arrays)
            return
        axis = next((axis for axis, size in enumerate(out.shape) if size >= 64), int(np.argmax(out.shape)))
        whole = [out, *[np.broadcast_to(a, out.shape) for a in arrays]]

        def run(first: int, last: int) -> None:
            with np.errstate(all="ignore"):
                fill(*[a[(slice(None),) * axis + (slice(first, last),)] for a in whole])

        self._pool.split(out.shape[axis], max(1, 2 * _MIN_TILE_CELLS * out.shape[axis] // out.size), run)

    def _tiles(self, flops: int) -> int:
        return max(1, min(self._pool.threads, flops // _MIN_TILE_FLOPS))

    def _grid(self, m: int, n: int, k: int) -> tuple[int, int]:
        """Tiles down and across a product. Each packs its own copy of the operands, and square ones pack the least."""
        tiles = self._tiles(2 * m * n * k)
        across = max(d for d in range(1, tiles + 1) if tiles % d == 0 and (d == 1 or d * d * m <= tiles * n))
        return tiles // across, across

    def _by_panels(self, like: Array, task: Callable[[slice], None]) -> None:
        def run(first: int, last: int) -> None:
            with np.errstate(all="ignore"):
                task(slice(first, last))

        self._pool.split(like.shape[1], max(1, 2 * _MIN_TILE_CELLS // like.shape[2]), run)


def _part(size: int, index: int, parts: int) -> slice:
    return slice(size * index // parts, size * (index + 1) // parts)


def _by_rows(a: Array) -> Array:
    has_rows = a.strides[2] == a.itemsize and a.strides[1] >= a.shape[2] * a.itemsize  # and is no broadcast
    return a if has_rows else np.ascontiguousarray(a)


def _select(out: Array, condition: Array, chosen: Array, other: Array) -> None:
    out[...] = np.where(condition, chosen, other)


def _adjoint(a: Array) -> Array:
    return (a.conj() if a.dtype.kind == "c" else a).swapaxes(1, 2)


def _substitute(b: Array, r: Array) -> None:
    """b ← b·r⁻ᴴ, a column at a time across the stack: for many small matrices this beats a call each."""
    r = r.conj()
    for column in reversed(range(b.shape[2])):
        b[:, :, column] /= r[:, None, column, column]
        b[:, :, :column] -= b[:, :, column, None] * r[:, None, :column, column]
