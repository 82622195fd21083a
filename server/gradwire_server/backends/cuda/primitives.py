"""The formulas' primitives on cuBLAS and our own elementwise kernels."""

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.cublas import Solve, Strided
from gradwire_server.backends.cuda.device import Device, Tensor
from gradwire_server.backends.cuda.geometry import SharedMatrices, ceil_div, grid_for
from gradwire_server.backends.cuda.sources import PIVOTS, Module
from gradwire_server.ops.base import Stack


class CudaPrimitives:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.xp = device.xp

    def cast(self, a: Stack, dtype: DType) -> Stack:
        if a.dtype == dtype:
            return a
        if a.dtype in dtypes.EXACT or dtype in dtypes.EXACT:
            a = self._widen(a).astype(dtype if dtype in dtypes.EXACT else dtypes.FLOAT64)
            return self.cast(a, dtype)
        result = self.xp.empty(a.shape, dtype)
        self._convert(Tensor(self.xp.ascontiguousarray(a), a.dtype), Tensor(result, dtype), a.size)
        return result

    def load(self, memory: Stack, spec: Spec, dtype: DType) -> Stack:
        """Device bytes that hold `spec`, as an array of `dtype`."""
        if spec.dtype == dtype:
            return memory.view(dtype).reshape(spec.shape)
        array = self.xp.empty(spec.shape, dtype)
        self._convert(Tensor(memory, spec.dtype), Tensor(array, dtype), spec.size)
        return array

    def store(self, memory: Stack, spec: Spec, value: Stack) -> None:
        """Broadcast and round a value into device bytes that hold `spec`."""
        if value.dtype == spec.dtype or spec.dtype in dtypes.EXACT:
            memory.view(spec.dtype).reshape(spec.shape)[...] = value
        else:
            value = self.xp.ascontiguousarray(self.xp.broadcast_to(value, spec.shape))
            self._convert(Tensor(value, value.dtype), Tensor(memory, spec.dtype), spec.size)

    def _convert(self, source: Tensor, target: Tensor, cells: int) -> None:
        """Copy contiguous cells from one floating dtype to another, rounding once."""
        self._launch_over_cells("cast", dtypes.compute_dtype(source.dtype, target.dtype), cells, source, target, cells)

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
        self._launch_over_cells("add", target.dtype, target.size, *operands, float(alpha), *target.shape)

    def divide_by_adjoint(self, b: Stack, r: Stack, *, lower: bool = False) -> None:
        self._trsm(r, b, Solve(left=False, lower=False, adjoint=True, unit=False))

    def solve_triangular(self, t: Stack, b: Stack, *, lower: bool, adjoint: bool = False, unit: bool = False) -> Stack:
        self._trsm(t, x := self.copy(b), Solve(True, lower, adjoint, unit))
        return x

    def _trsm(self, r: Stack, b: Stack, how: Solve) -> None:
        count, m, k = b.shape
        r = self._by_rows(r)
        if count == 1 or (count <= 8 and r.shape[1] >= 64):  # the batched routine is tuned for many small matrices
            for item in range(count):
                one = slice(item, item + 1)
                self._device.blas.trsm(b.dtype, m, k, self._strided(r[one]), self._strided(b[one]), how)
            return
        stacks = [self._strided(r), self._strided(b)]
        items = self.xp.arange(count, dtype=np.int64)
        pointers = [items * (stack.item_step * b.itemsize) + stack.address for stack in stacks]
        r_list, b_list = (s._replace(address=self._device.address(p)) for s, p in zip(stacks, pointers, strict=True))
        self._device.blas.trsm(b.dtype, m, k, r_list, b_list, how, count)

    def triu(self, a: Stack) -> Stack:
        upper = self.xp.empty(a.shape, a.dtype)
        self._launch_over_cells(
            "triu", a.dtype, a.size, *self._operand(self._by_rows(a)), Tensor(upper, a.dtype), *a.shape
        )
        return upper

    def skew_lower(self, p: Stack) -> Stack:
        n = self.xp.empty(p.shape, p.dtype)
        operand = self._operand(self._by_rows(p))
        self._launch_over_cells("skew_lower", p.dtype, p.size, *operand, Tensor(n, p.dtype), *p.shape[:2])
        return n

    def qr(self, a: Stack, *, complete: bool = False) -> tuple[Stack, Stack]:
        count, m, n = a.shape
        k = min(m, n)
        fit = SharedMatrices.fit(a.dtype, (m, n), (m, k), (1, k))
        if fit is None or (complete and m > n):
            q, r = self.xp.linalg.qr(a, "complete" if complete else "reduced")
            return q, r
        q, r = self.xp.empty((count, m, k), a.dtype), self.xp.empty((count, k, n), a.dtype)
        tensors = [Tensor(each, a.dtype) for each in (self.xp.ascontiguousarray(a), q, r)]
        module, blocks = Module("small_matrices.cu", a.dtype), ceil_div(count, fit.per_block)
        self._device.launch(module, "qr", blocks, [*tensors, count, fit.per_block, m, n], fit.shared_bytes)
        return q, r

    def lu(self, a: Stack) -> tuple[Stack, Stack, Stack]:
        count, n, _ = a.shape
        swaps = self._device.solver.getrf(by_columns := self.copy(a.swapaxes(1, 2)))
        order, odd = self.xp.empty((count, n), np.int64), self.xp.empty(count, bool)
        tensors = [Tensor(each, each.dtype) for each in (swaps, order, odd)]
        self._device.launch(PIVOTS, "order_of_swaps", grid_for(self._device, count), [*tensors, count, n])
        return self.copy(by_columns.swapaxes(1, 2)), order, odd

    def cholesky(self, a: Stack) -> tuple[Stack, Stack]:
        faults, index = self._device.solver.potrf(factor := self.copy(a)), self.xp.arange(a.shape[1])
        return self.xp.where(index <= index[:, None], factor, self.xp.zeros((), a.dtype)), faults

    def copy(self, a: Stack) -> Stack:
        return a.copy("C")

    def elementwise(self, function: str, *arrays: Stack) -> Stack:
        if function in ("where", "real", "imag"):  # these only move values
            return getattr(self.xp, function)(*arrays)
        return self._narrow(getattr(self.xp, function)(*map(self._widen, arrays)), arrays[0].dtype)

    def reduce(self, function: str, a: Stack, axes: tuple[int, ...]) -> Stack:
        return self.cast(getattr(self.xp, function)(self._widen(a), axis=axes, keepdims=True), a.dtype)

    def _widen(self, a: Stack) -> Stack:
        return self.cast(a, dtypes.compute_dtype(a.dtype, dtypes.FLOAT64)) if a.dtype in dtypes.INEXACT else a

    def _narrow(self, result: Stack, argument: DType) -> Stack:
        if argument in (dtypes.FLOAT32, dtypes.COMPLEX64) and result.dtype in dtypes.INEXACT:
            return self.cast(result, argument if result.dtype in dtypes.COMPLEX else dtypes.FLOAT32)
        return result

    def _launch_over_cells(self, kernel: str, dtype: DType, cells: int, *arguments: Tensor | int | float) -> None:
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
