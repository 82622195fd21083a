"""The formulas' primitives on NumPy and BLAS. A large matrix is cut into tiles for the pool."""

import math

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.pool import Pool

# Less than this is not worth another thread's waking.
_MIN_TILE_FLOPS = 1 << 23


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
    ) -> Array:
        a, b = _adjoint(a) if adjoint_a else a, _adjoint(b) if adjoint_b else b
        (count, m, k), n = a.shape, b.shape[2]
        c = np.empty((count, m, n), a.dtype) if add_to is None else add_to
        tiles = self._tiles(2 * m * n * k)
        # Each tile packs its own copy of the operands, and square tiles pack the least.
        across = max(d for d in range(1, tiles + 1) if tiles % d == 0 and (d == 1 or d * d * m <= tiles * n))
        down = tiles // across

        def multiply(first: int, last: int) -> None:
            for tile in range(first, last):
                i, j = divmod(tile, across)
                rows, columns = (
                    slice(m * i // down, m * (i + 1) // down),
                    slice(n * j // across, n * (j + 1) // across),
                )
                target = c[:, rows, columns]
                with np.errstate(all="ignore"):
                    if add_to is not None:
                        self.add(target, a[:, rows] @ b[:, :, columns], alpha)
                    else:
                        np.matmul(a[:, rows], b[:, :, columns], out=target)
                        if alpha != 1:
                            target *= alpha

        self._pool.split(tiles, 1, multiply)
        return c

    def add(self, target: Array, values: Array, alpha: float = 1.0) -> None:
        if alpha == -1:
            target -= values
        else:
            target += values if alpha == 1 else alpha * values

    def divide_by_adjoint(self, b: Array, r: Array) -> None:
        count, m, k = b.shape
        if count > k and m * k <= 256:
            _substitute(b, r)
            return
        r = r if r.strides[2] == r.itemsize else np.ascontiguousarray(r)

        def solve(first: int, last: int) -> None:
            for item in range(count):
                blas.divide_by_adjoint(b[item, first:last], r[item])

        self._pool.split(m, math.ceil(m / self._tiles(m * k * k)), solve)

    def triu(self, a: Array) -> Array:
        return np.triu(a)

    def skew_lower(self, p: Array) -> Array:
        n = np.tril(p - _adjoint(p), -1)
        if p.dtype.kind == "c":
            np.einsum("bii->bi", n.imag)[...] = p.diagonal(0, 1, 2).imag
        return n

    def qr(self, a: Array) -> tuple[Array, Array]:
        q, r = np.linalg.qr(a)
        return q, r

    def _tiles(self, flops: int) -> int:
        return max(1, min(self._pool.threads, flops // _MIN_TILE_FLOPS))


def _adjoint(a: Array) -> Array:
    return (a.conj() if a.dtype.kind == "c" else a).swapaxes(1, 2)


def _substitute(b: Array, r: Array) -> None:
    """b ← b·r⁻ᴴ, a column at a time across the stack: for many small matrices this beats a call each."""
    r = r.conj()
    for column in reversed(range(b.shape[2])):
        b[:, :, column] /= r[:, None, column, column]
        b[:, :, :column] -= b[:, :, column, None] * r[:, None, :column, column]
