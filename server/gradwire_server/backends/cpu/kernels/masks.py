"""Kernels that only move values: lu_unpack, fill_diagonal, and spreading a sum's cotangent."""

import functools

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels.base import INDEX, Kernel, Recipe, at, compiled, reads, writes
from gradwire_server.backends.cpu.kernels.memory import aligned_zeros, before_line, copy, fence, is_streamed, write
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops.fill_diagonal import Diagonal
from gradwire_server.ops.layout import Signature

_RUN_BYTES = 1 << 19
_STAGED_BYTES = 1 << 12  # short rows are gathered into this much before they are streamed
_BYTE = np.dtype(np.uint8)


def choose_lu_unpack(signature: Signature) -> Recipe:
    return Recipe(_build_lu_unpack, (signature.compute,))


def choose_fill_diagonal(signature: Signature) -> Recipe:
    return Recipe(_build_fill_diagonal)


def _build_lu_unpack(dtype: DType) -> Kernel:
    absent, capacity = np.empty(0, dtype), _STAGED_BYTES // dtype.itemsize

    @compiled(reads(dtype, 1), reads(dtype, 1), writes(dtype, 1), *[INDEX] * 5)
    def merge(dl: Array, du: Array, da: Array, m: int, n: int, streamed: int, first_row: int, last_row: int) -> None:
        k, staged, filled, written = min(m, n), aligned_zeros(capacity + n, da), 0, first_row * n
        item, i = divmod(first_row, m)
        for row in range(first_row, last_row):
            below = min(i, n)
            if dl.size == 0 or du.size == 0:
                staged[filled : filled + n] = 0
            copy(staged, filled, dl, row * k, below if dl.size else 0, None)
            copy(staged, filled + below, du, (item * k + i) * n + below, n - below if du.size else 0, None)
            filled += n
            if filled >= capacity or row == last_row - 1:
                write(da, written, staged, 0, filled, None, streamed)
                filled, written = 0, written + filled
            item, i = (item, i + 1) if i + 1 < m else (item + 1, 0)
        fence()

    def kernel(pool: Pool, signature: Signature, dl: Array | None, du: Array | None, da: Array) -> None:
        (count, m, n), grads = da.shape, [absent if grad is None else grad.reshape(-1) for grad in (dl, du)]
        run = functools.partial(merge, *grads, da.reshape(-1), m, n, is_streamed(da))
        pool.share(count * m, _RUN_BYTES // (n * da.itemsize), run)

    return kernel


def build_spread(dtype: DType) -> Kernel:
    """The gradient of a sum: every row of an item is the item's cotangent."""

    @compiled(reads(dtype, 1), writes(dtype, 1), *[INDEX] * 4)
    def spread(g: Array, dx: Array, rows: int, inner: int, first_row: int, last_row: int) -> None:
        for item in range(first_row // rows, -(-last_row // rows)):
            first, last = max(first_row, item * rows), min(last_row, (item + 1) * rows)
            if inner == 1:
                # A vector that straddles two cache lines takes twice as long to store.
                value, aligned = g[at(item)], min(first + before_line(dx, first), last)
                for row in range(first, aligned):
                    dx[at(row)] = value
                for row in range(aligned, last):
                    dx[at(row)] = value
            else:
                for row in range(first, last):
                    copy(dx, row * inner, g, item * inner, inner, None)

    def kernel(pool: Pool, signature: Signature, x: None, g: Array, dx: Array) -> None:
        count, rows, inner = dx.shape
        run = functools.partial(spread, g.reshape(-1), dx.reshape(-1), rows, inner)
        pool.share(count * rows, 2 * _RUN_BYTES // (inner * dx.itemsize), run)

    return kernel


def _build_fill_diagonal() -> Kernel:
    @compiled(reads(_BYTE, 1), writes(_BYTE, 1), *[INDEX] * 3)
    def copy_bytes(source: Array, target: Array, streamed: int, first: int, last: int) -> None:
        write(target, first, source, first, last - first, None, streamed)
        fence()

    def kernel(pool: Pool, signature: Signature, dy: Array, dx: Array) -> None:
        source, target = (array.reshape(-1).view(_BYTE) for array in (dy, dx))
        pool.share(dx.nbytes, _RUN_BYTES, functools.partial(copy_bytes, source, target, is_streamed(target)))
        Diagonal(*signature.params).zero(dx.reshape(len(dx), -1))

    return kernel
