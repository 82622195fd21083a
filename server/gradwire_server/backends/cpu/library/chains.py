"""Products of three large real square matrices, one panel of columns at a time, for processors with AVX-512.

A panel goes through both products on one thread, so no thread waits for another.
"""

import array
import ctypes

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.arenas import Arena
from gradwire_server.backends.cpu.codegen import gemm
from gradwire_server.backends.cpu.codegen.processor import host_processor
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.pool import Pool

# Our kernel copies nothing. Its panels are as wide as its block of registers.
_ROWS, _VECTORS, _PANEL_BYTES = 6, 4, 256
# It beats BLAS if there are enough panels to share out evenly, and two of them fit in a core's cache.
_MIN_PANELS, _MAX_ORDER = 16, 2048


def suits_our_kernel(n: int, dtype: DType) -> bool:
    in_range = _MIN_PANELS * _PANEL_BYTES // dtype.itemsize <= n <= _MAX_ORDER
    return in_range and dtype.kind == "f" and host_processor().has_avx512


def between_transposes(pool: Pool, y: Array, g: Array, out: Array, scale: float) -> None:
    """out ← scale·yᵀ g yᵀ, for single matrices."""
    n, dtype, transposed = len(out), out.dtype, np.empty_like(y)
    width = _PANEL_BYTES // dtype.itemsize

    def transpose(rows: slice) -> None:
        for columns in parallel.blocks(n):
            transposed[rows, columns] = parallel.transposed(y[columns, rows])

    def multiply(columns: slice) -> None:
        panels = np.ndarray((2, n, width), dtype, Arena(2 * n * _PANEL_BYTES).memory)
        first, second = panels[:, :, : columns.stop - columns.start]
        np.multiply(transposed[:, columns], scale, out=first)
        _by_our_kernel(g, first, second)
        _by_our_kernel(transposed, second, out[:, columns])

    parallel.each(pool, parallel.blocks(n), transpose)
    parallel.each(pool, parallel.blocks(n, width), multiply)


def _by_our_kernel(a: Array, b: Array, out: Array) -> None:
    kernel = gemm.address(gemm.Block(host_processor(), out.dtype, _ROWS, _VECTORS, by_columns=False))
    a_down, b_down, out_down = (each.strides[0] // each.itemsize for each in (a, b, out))
    operands = a.ctypes.data, a_down, 1, b.ctypes.data, b_down, out.ctypes.data, out_down
    words = array.array("q", [*out.shape, len(b), *operands])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel)(words.buffer_info()[0])
