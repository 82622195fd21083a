"""Matrix products as launches that the walker can make."""

from typing import NamedTuple

import numpy as np

from gradwire_proto.dtypes import COMPUTE, DType
from gradwire_server.backends.cpu import blas
from gradwire_server.backends.cpu.codegen import gemm, panels
from gradwire_server.backends.cpu.codegen.processor import Processor
from gradwire_server.backends.cpu.codegen.walker import NativeCall, fortran_caller, repeated
from gradwire_server.compiler.executable import Address, ArrayRef, Rows

_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype) for dtype in COMPUTE}
# Our kernel reads a panel of the right matrix once for each few rows, so the panel must stay in the cache.
_MAX_PANEL_BYTES = 512 << 10
# Once every side of a product is longer than this, copies pay for themselves.
_MAX_THIN = 256


class _Matrix(NamedTuple):
    address: Address
    rows: int | Rows
    columns: int | Rows
    down: int
    across: int

    @property
    def transposed(self) -> "_Matrix":
        return _Matrix(self.address, self.columns, self.rows, self.across, self.down)

    def is_column_major(self, tile: int) -> bool:
        rows, columns = _most(self.rows, tile), _most(self.columns, tile)
        return (self.down == 1 or rows == 1) and (self.across >= rows or columns == 1)

    def for_fortran(self, tile: int) -> tuple[int, int]:
        """Its letter and its leading dimension."""
        if self.is_column_major(tile):
            return ord("N"), self.across if _most(self.columns, tile) > 1 else _most(self.rows, tile)
        return ord("T"), self.transposed.for_fortran(tile)[1]


def product_call(a_ref: ArrayRef, b_ref: ArrayRef, out_ref: ArrayRef, tile: int, processor: Processor) -> NativeCall:
    """out ← a b, for stacks of matrices, in a stage whose tiles have at most so many rows."""
    refs, count, dtype = (a_ref, b_ref, out_ref), out_ref.shape[0], out_ref.dtype
    a, b, out = map(_matrix, refs)
    call = (
        _in_place(a, b, out, dtype, tile, processor)
        or _by_panels(a, b, out, dtype, tile, processor)
        or _by_blas(a, b, out, dtype, tile)
    )
    if count == 1:
        return call
    # By identity, since both operands may start at one address and yet have different strides.
    strides = {
        position: ref.strides[0] * dtype.itemsize
        for position, argument in enumerate(call[1])
        for ref in refs
        if argument is ref.address
    }
    return repeated(call, count, strides)


def _in_place(a: _Matrix, b: _Matrix, c: _Matrix, dtype: DType, tile: int, processor: Processor) -> NativeCall | None:
    """Vectors can run along the rows of b, or along the columns of a, if those are contiguous."""
    choices = []
    for left, right, out in (a, b, c), (b.transposed, a.transposed, c.transposed):
        m, n, k = (_most(size, tile) for size in (out.rows, out.columns, left.columns))
        if right.across == 1 and min(m, n) > 1 and min(m, n, k) <= _MAX_THIN:
            choices += [
                (block.cost(m, n, k), block, left, right, out)
                for block in gemm.blocks_for(processor, dtype, m, by_columns=out.across != 1)
                if k * block.vectors * processor.vector_bytes <= _MAX_PANEL_BYTES
            ]
    if not choices:
        return None
    _, block, a, b, c = min(choices, key=lambda choice: choice[0])
    operands = a.address, a.down, a.across, b.address, b.down, c.address, c.across if block.by_columns else c.down
    return gemm.address(block), (c.rows, c.columns, a.columns, *operands)


def _by_panels(a: _Matrix, b: _Matrix, c: _Matrix, dtype: DType, tile: int, processor: Processor) -> NativeCall | None:
    if c.across != 1:
        a, b, c = b.transposed, a.transposed, c.transposed
    m, n, k = (_most(size, tile) for size in (c.rows, c.columns, a.columns))
    if not panels.suits(processor, dtype, m, n, k):
        return None
    by_columns = b.across != 1
    operands = a.address, a.down, a.across, b.address, b.across if by_columns else b.down, c.address, c.down
    return panels.address(processor, dtype, n, by_columns), (c.rows, c.columns, a.columns, *operands)


def _by_blas(a: _Matrix, b: _Matrix, out: _Matrix, dtype: DType, tile: int) -> NativeCall:
    zero = _ZERO_AND_ONE[dtype].ctypes.data
    one = zero + dtype.itemsize
    if out.columns != 1 and (out.rows == 1 or not out.is_column_major(tile)):
        a, b, out = b.transposed, a.transposed, out.transposed
    a_letter, a_step = a.for_fortran(tile)
    if out.columns == 1:
        shape = (a.rows, a.columns) if a.is_column_major(tile) else (a.columns, a.rows)
        x, y = (b.address, max(1, b.down)), (out.address, max(1, out.down))
        routine = blas.address("gemv", dtype)
        return fortran_caller("gemv"), (routine, a_letter, *shape, one, a.address, a_step, *x, zero, *y)
    (b_letter, b_step), (_, out_step) = b.for_fortran(tile), out.for_fortran(tile)
    head = blas.address("gemm", dtype), a_letter, b_letter, out.rows, out.columns, a.columns
    return fortran_caller("gemm"), (*head, one, a.address, a_step, b.address, b_step, zero, out.address, out_step)


def _matrix(ref: ArrayRef) -> _Matrix:
    return _Matrix(ref.address, ref.shape[-2], ref.shape[-1], ref.strides[-2], ref.strides[-1])


def _most(size: int | Rows, tile: int) -> int:
    return size.constant + size.inside * tile if isinstance(size, Rows) else size
