"""Kernels that only move values: lu_unpack, fill_diagonal, and spreading a sum's cotangent."""

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels.base import INDEX, Kernel, Recipe, at, compiled, reads, writes
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops.fill_diagonal import Diagonal
from gradwire_server.ops.layout import Signature

# A single large item is split into runs of this many bytes.
_RUN_BYTES = 1 << 20


def choose_lu_unpack(signature: Signature) -> Recipe:
    return Recipe(_build_lu_unpack, (signature.compute,))


def choose_fill_diagonal(signature: Signature) -> Recipe:
    return FILL_DIAGONAL


def _build_lu_unpack(dtype: DType) -> Kernel:
    zero, absent = dtype.type(0), np.empty((0, 0, 0), dtype)

    @compiled(reads(dtype, 3), reads(dtype, 3), writes(dtype, 3), INDEX, INDEX)
    def merge(dl: Array, du: Array, da: Array, first_row: int, last_row: int) -> None:
        count, _, n = da.shape
        for item in range(count):
            for i in range(first_row, last_row):
                below = min(i, n)
                for j in range(below):
                    da[item, at(i), j] = dl[item, at(i), j] if dl.size else zero
                for j in range(below, n):
                    da[item, at(i), at(j)] = du[item, at(i), at(j)] if du.size else zero

    def kernel(pool: Pool, signature: Signature, dl: Array | None, du: Array | None, da: Array) -> None:
        grads = [absent if grad is None else grad for grad in (dl, du)]
        pool.split(da.shape[1], _rows_per_run(da), lambda first, last: merge(*grads, da, first, last))

    return kernel


def build_spread(dtype: DType) -> Kernel:
    """The gradient of a sum: every row of an item is the item's cotangent."""

    @compiled(reads(dtype, 3), writes(dtype, 3), INDEX, INDEX)
    def spread(g: Array, dx: Array, first_row: int, last_row: int) -> None:
        count, rows, inner = dx.shape
        flat = dx.reshape(-1)
        for item in range(count):
            if inner == 1:
                value = g[item, 0, 0]
                for row in range(first_row, last_row):
                    flat[at(item * rows + row)] = value
            else:
                for row in range(first_row, last_row):
                    for column in range(inner):
                        dx[item, at(row), column] = g[item, 0, column]

    def kernel(pool: Pool, signature: Signature, x: None, g: Array, dx: Array) -> None:
        pool.split(dx.shape[1], _rows_per_run(dx), lambda first, last: spread(g, dx, first, last))

    return kernel


def _rows_per_run(stack: Array) -> int:
    return max(1, _RUN_BYTES * stack.shape[1] // stack.nbytes)


def _fill_diagonal(pool: Pool, signature: Signature, dy: Array, dx: Array) -> None:
    """All but a few cells are a plain copy, and nothing compiled would beat memcpy at that."""
    source, target = dy.reshape(-1), dx.reshape(-1)
    step = _RUN_BYTES // dx.itemsize
    pool.split(dx.size, step, lambda first, last: np.copyto(target[first:last], source[first:last]))
    Diagonal(*signature.params).zero(dx)


FILL_DIAGONAL = Recipe(lambda: _fill_diagonal)
