"""Products of three large real square matrices, one panel of columns at a time.

A panel goes through both products on one thread, so no thread waits for another.
"""

import array
import ctypes
from collections.abc import Callable

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.arenas import Arena
from gradwire_server.backends.cpu.codegen import gemm
from gradwire_server.backends.cpu.codegen.processor import host_processor
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.pool import Pool

# Below this order, a sandwich saves less than its panels cost.
MIN_SANDWICH_ORDER = 768
# BLAS copies a whole matrix for each panel, so its panels are wide.
BLAS_PANEL = 256
# Our kernel copies nothing. Its panels are as wide as its block of registers.
_ROWS, _VECTORS, _PANEL_BYTES = 6, 4, 256
# It beats BLAS if there are enough panels to share out evenly, and two of them fit in a core's cache.
_MIN_PANELS, _MAX_ORDER = 16, 2048


def suits_our_kernel(n: int, dtype: DType) -> bool:
    in_range = _MIN_PANELS * _PANEL_BYTES // dtype.itemsize <= n <= _MAX_ORDER
    return in_range and dtype.kind == "f" and host_processor().has_avx512


def between_transposes(pool: Pool, y: Array, g: Array, out: Array, scale: float) -> None:
    """out ← scale·yᵀ g yᵀ, for single matrices."""
    transposed = np.empty_like(y)
    _by_blocks(pool, transposed, lambda rows, columns: _transposed(y[columns, rows]))
    _multiply(pool, transposed, g, out, scale, lower=False)


def sandwich(pool: Pool, s: Array, v: Array, out: Array) -> None:
    """out ← s v s, for a symmetric s and the symmetric part of v. Only half of the second product is computed."""
    for item in range(len(out)):
        _sandwich(pool, s[item], v[item], out[item])


def _sandwich(pool: Pool, s: Array, v: Array, out: Array) -> None:
    def mirrored(rows: slice, columns: slice) -> Array | None:
        if rows == columns:
            return np.tril(out[rows, rows]) + np.tril(out[rows, rows], -1).T
        return _transposed(out[columns, rows]) if rows.start < columns.start else None

    symmetric = np.empty_like(v)
    _by_blocks(pool, symmetric, lambda rows, columns: v[rows, columns] + _transposed(v[columns, rows]))
    _multiply(pool, s, symmetric, out, 0.5, lower=True)
    _by_blocks(pool, out, mirrored)


def _multiply(pool: Pool, a: Array, b: Array, out: Array, scale: float, *, lower: bool) -> None:
    """out ← scale·a b a. With `lower`, most of the upper triangle is left as it was."""
    n, dtype = len(out), out.dtype
    ours = suits_our_kernel(n, dtype)
    product, width = (_by_our_kernel, _PANEL_BYTES // dtype.itemsize) if ours else (np.matmul, BLAS_PANEL)

    def run(columns: slice) -> None:
        panels = np.ndarray((2, n, width), dtype, Arena(2 * n * width * dtype.itemsize).memory)
        first, second = panels[:, :, : columns.stop - columns.start]
        rows = slice(columns.start if lower else 0, n)
        np.multiply(a[:, columns], scale, out=first)
        product(b, first, second)
        product(a[rows], second, out[rows, columns])

    parallel.each(pool, parallel.blocks(n, width), run)


def _by_our_kernel(a: Array, b: Array, out: Array) -> None:
    kernel = gemm.address(gemm.Block(host_processor(), out.dtype, _ROWS, _VECTORS, by_columns=False))
    a_down, b_down, out_down = (each.strides[0] // each.itemsize for each in (a, b, out))
    operands = a.ctypes.data, a_down, 1, b.ctypes.data, b_down, out.ctypes.data, out_down
    words = array.array("q", [*out.shape, len(b), *operands])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel)(words.buffer_info()[0])


def _by_blocks(pool: Pool, out: Array, block_at: Callable[[slice, slice], Array | None]) -> None:
    """Fills each block of a matrix for which there is a value."""
    places = parallel.blocks(len(out))

    def fill(rows: slice) -> None:
        for columns in places:
            if (block := block_at(rows, columns)) is not None:
                out[rows, columns] = block

    parallel.each(pool, places, fill)


def _transposed(block: Array) -> Array:
    """The copy is compact, so that reading it across stays in cache."""
    return block.copy().T
