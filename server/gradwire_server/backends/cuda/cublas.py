"""gemm and trsm on stacks of row-major matrices, over cuBLAS's column-major routines.

cuBLAS sees each matrix transposed. So a product swaps its operands, a solve swaps its side and triangle,
and both keep their adjoint flags. Nothing is copied.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire_proto.dtypes import DType

PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}

# From cublas_api.h.
_OP_N, _OP_T, _OP_C = 0, 1, 2
_SIDE_LEFT, _SIDE_RIGHT = _FILL_LOWER, _FILL_UPPER = _DIAG_NON_UNIT, _DIAG_UNIT = 0, 1


class Strided(NamedTuple):
    """A stack of matrices in device memory. Steps count elements."""

    address: int
    item_step: int
    row_step: int


class Solve(NamedTuple):
    """b ← op(t)⁻¹ b if `left`, else b ← b op(t)⁻¹."""

    left: bool
    lower: bool
    adjoint: bool
    unit: bool


class Cublas:
    def __init__(self, binding: Any, handle: Callable[[], int]) -> None:
        """`binding` is `cupy.cuda.cublas`, which sets the current stream. `handle` gives this thread's handle."""
        self._binding = binding
        self._handle = handle

    def gemm(
        self,
        dtype: DType,
        shape: tuple[int, int, int, int],
        a: Strided,
        b: Strided,
        c: Strided,
        *,
        adjoint_a: bool,
        adjoint_b: bool,
        alpha: float,
        beta: float,
    ) -> None:
        """c ← alpha·a·b + beta·c, where `shape` is (count, m, n, k)."""
        count, m, n, k = shape
        scalars = np.array([alpha, beta], dtype)  # cuBLAS reads them by address, during the call
        self._routine(dtype, "gemmStridedBatched")(
            self._handle(),
            *(_adjoint(dtype) if flag else _OP_N for flag in (adjoint_b, adjoint_a)),
            *(n, m, k),
            scalars.ctypes.data,
            *(b.address, b.row_step, b.item_step),
            *(a.address, a.row_step, a.item_step),
            scalars.ctypes.data + dtype.itemsize,
            *(c.address, c.row_step, c.item_step),
            count,
        )

    def trsm(self, dtype: DType, m: int, k: int, t: Strided, b: Strided, how: Solve, count: int | None = None) -> None:
        """Solves with a triangular t in place, for an m×k b.

        With `count`, the addresses are those of device arrays that point at that many matrices.
        """
        one = np.ones(1, dtype)
        self._routine(dtype, "trsm" if count is None else "trsmBatched")(
            self._handle(),
            _SIDE_RIGHT if how.left else _SIDE_LEFT,
            _FILL_UPPER if how.lower else _FILL_LOWER,
            _adjoint(dtype) if how.adjoint else _OP_N,
            _DIAG_UNIT if how.unit else _DIAG_NON_UNIT,
            *(k, m),
            one.ctypes.data,
            *(t.address, t.row_step),
            *(b.address, b.row_step),
            *(() if count is None else (count,)),
        )

    def getrf_batched(self, dtype: DType, n: int, pointers: int, swaps: int, info: int, count: int) -> None:
        """LU factorises column-major matrices in place."""
        self._routine(dtype, "getrfBatched")(self._handle(), n, pointers, n, swaps, info, count)

    def _routine(self, dtype: DType, name: str) -> Any:
        return getattr(self._binding, PREFIXES[dtype.char] + name)


def _adjoint(dtype: DType) -> int:
    return _OP_C if dtype.kind == "c" else _OP_T
