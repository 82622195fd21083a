"""The formulas' primitives on cuBLAS and our own elementwise kernels."""

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_server.backends.cuda.cublas import Strided
from gradwire_server.backends.cuda.device import Device, Tensor
from gradwire_server.backends.cuda.geometry import SharedMatrices, ceil_div, grid_for
from gradwire_server.backends.cuda.sources import Module
from gradwire_server.ops.base import Stack


class CudaPrimitives:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.xp = device.xp

    def cast(self, a: Stack, dtype: DType) -> Stack:
        if a.dtype == dtype:
            return a
        result = self.xp.empty(a.shape, dtype)
        self.convert(Tensor(self.xp.ascontiguousarray(a), a.dtype), Tensor(result, dtype), a.size)
        return result

    def convert(self, source: Tensor, target: Tensor, cells: int) -> None:
        """Copy contiguous cells from one floating dtype to another, rounding once."""
        self._elementwise("cast", dtypes.compute_dtype(source.dtype, target.dtype), cells, source, target, cells)

    def matmul(
        self,
        a: Stack,
        b: Stack,
        *,
        adjoint_a: bool = False,
        adjoint_b: bool = False,
        alpha: float = 1.0,
        add_to: Stack | None = None,
        upper: bool = False,
    ) -> Stack:
        a, b = self._by_rows(a), self._by_rows(b)
        m, k = a.shape[:0:-1] if adjoint_a else a.shape[1:]
        count, n = a.shape[0], b.shape[1 if adjoint_b else 2]
        c = self.xp.empty((count, m, n), a.dtype) if add_to is None else add_to
        self._device.blas.gemm(
            a.dtype,
            (count, m, n, k),
            self._strided(a),
            self._strided(b),
            self._strided(c),
            adjoint_a=adjoint_a,
            adjoint_b=adjoint_b,
            alpha=alpha,
            beta=0.0 if add_to is None else 1.0,
        )
        return c

    def add(self, target: Stack, values: Stack, alpha: float = 1.0) -> None:
        operands = (*self._operand(target), *self._operand(self._by_rows(values)))
        self._elementwise("add", target.dtype, target.size, *operands, float(alpha), *target.shape)

    def divide_by_adjoint(self, b: Stack, r: Stack, *, lower: bool = False) -> None:
        count, m, k = b.shape
        r = self._by_rows(r)
        if count == 1 or (count <= 8 and k >= 64):  # the batched routine is tuned for many small matrices
            for item in range(count):
                one = slice(item, item + 1)
                self._device.blas.trsm(b.dtype, m, k, self._strided(r[one]), self._strided(b[one]))
            return
        stacks = [self._strided(r), self._strided(b)]
        items = self.xp.arange(count, dtype=np.int64)
        pointers = [items * (stack.item_step * b.itemsize) + stack.address for stack in stacks]
        r_list, b_list = (s._replace(address=self._device.address(p)) for s, p in zip(stacks, pointers, strict=True))
        self._device.blas.trsm(b.dtype, m, k, r_list, b_list, count)

    def triu(self, a: Stack) -> Stack:
        upper = self.xp.empty(a.shape, a.dtype)
        self._elementwise("triu", a.dtype, a.size, *self._operand(self._by_rows(a)), Tensor(upper, a.dtype), *a.shape)
        return upper

    def skew_lower(self, p: Stack) -> Stack:
        n = self.xp.empty(p.shape, p.dtype)
        operand = self._operand(self._by_rows(p))
        self._elementwise("skew_lower", p.dtype, p.size, *operand, Tensor(n, p.dtype), *p.shape[:2])
        return n

    def qr(self, a: Stack) -> tuple[Stack, Stack]:
        count, m, n = a.shape
        k = min(m, n)
        fit = SharedMatrices.fit(a.dtype, (m, n), (m, k), (1, k))
        if fit is None:
            q, r = self.xp.linalg.qr(a)
            return q, r
        q, r = self.xp.empty((count, m, k), a.dtype), self.xp.empty((count, k, n), a.dtype)
        tensors = [Tensor(each, a.dtype) for each in (self.xp.ascontiguousarray(a), q, r)]
        module, blocks = Module("small_matrices.cu", a.dtype), ceil_div(count, fit.per_block)
        self._device.launch(module, "qr", blocks, [*tensors, count, fit.per_block, m, n], fit.shared_bytes)
        return q, r

    def _elementwise(self, kernel: str, dtype: DType, cells: int, *arguments: Tensor | int | float) -> None:
        self._device.launch(Module("elementwise.cu", dtype), kernel, grid_for(self._device, cells), arguments)

    def _by_rows(self, a: Stack) -> Stack:
        return a if _has_rows(a) else self.xp.ascontiguousarray(a)

    def _strided(self, a: Stack) -> Strided:
        assert _has_rows(a), "an array that is written in place must have contiguous rows"
        # The stride of an axis of length 1 may be anything, and cuBLAS checks it all the same.
        row_step = a.strides[1] // a.itemsize if a.shape[1] > 1 else a.shape[2]
        item_step = a.strides[0] // a.itemsize if a.shape[0] > 1 else a.shape[1] * row_step
        return Strided(self._device.address(a), item_step, row_step)

    def _operand(self, a: Stack) -> tuple[Tensor, int, int]:
        _, item_step, row_step = self._strided(a)
        return Tensor(a, a.dtype), item_step, row_step


def _has_rows(a: Stack) -> bool:
    """Whether each row is contiguous, and comes after the one before."""
    _, rows, columns = a.shape
    return bool((columns == 1 or a.strides[2] == a.itemsize) and (rows == 1 or a.strides[1] >= columns * a.itemsize))
