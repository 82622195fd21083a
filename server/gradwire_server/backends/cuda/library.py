"""The library calls of an executable, over cuBLAS, cuSOLVER, CuPy and the kernels of factors.cu.

A routine is planned from its op and its arrays' specs. That gives the sizes of its temporaries, and a function that
queues it, given the addresses of its inputs, its outputs and those temporaries.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire_graph.graph import Op
from gradwire_graph.ops.factorisations import CholeskyFactor, CholeskyInverse, Lu, LuInverse, LuSolve, Substitute
from gradwire_graph.ops.library import HOST, LibraryOp
from gradwire_graph.ops.linalg import Matmul, Qr
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda import fused, products
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.cublas import Solve
from gradwire_server.backends.cuda.device import Argument, Tensor
from gradwire_server.backends.cuda.geometry import SharedMatrices, ceil_div
from gradwire_server.backends.cuda.pointer import NULL, Pointer, room_for
from gradwire_server.backends.cuda.sources import Module
from gradwire_server.compiler.executable import LibraryCall
from gradwire_server.ops import KernelCall

_INT_BYTES, _ADDRESS_BYTES, _FINDINGS_BYTES = 4, 8, 8
_L, _U = Solve(lower=True, adjoint=False, unit=True), Solve(lower=False, adjoint=False, unit=False)


class Routine(NamedTuple):
    temporaries: Sequence[int]
    queue: Callable[..., None]


class Library:
    def __init__(self, kernels: HandWritten) -> None:
        self._kernels = kernels
        self._device = kernels.device
        self._planners: dict[type[Op], Callable[..., Routine]] = {
            Lu: self._lu,
            LuSolve: self._lu_solve,
            LuInverse: self._lu_inverse,
            CholeskyFactor: self._cholesky,
            CholeskyInverse: self._cholesky_inverse,
            Substitute: self._substitute,
            Qr: self._qr,
            KernelCall: self._kernel_call,
        }

    def workspace(self, op: Op, specs: Sequence[Spec]) -> int:
        """The bytes of a call's temporaries, given the specs of its inputs and then its outputs."""
        return products.workspace_bytes(specs) if isinstance(op, Matmul) else room_for(self.plan(op, specs).temporaries)

    def plan(self, op: Op, specs: Sequence[Spec]) -> Routine:
        """Of any call but a product."""
        return self._evaluation(op, *specs) if isinstance(op, LibraryOp) else self._planners[type(op)](op, *specs)

    def multiply(
        self, specs: Sequence[Spec], strides: Sequence[Sequence[int]], pointers: Sequence[Pointer], workspace: Pointer
    ) -> None:
        products.multiply(self._kernels, specs, strides, pointers, workspace)

    def _evaluation(self, op: LibraryOp, *specs: Spec) -> Routine:
        """CuPy allocates the temporaries itself, as `borrowed_bytes` allows for."""
        device, count = self._device, op.arity or 0

        def queue(*pointers: Pointer) -> None:
            arrays = [*map(device.view, pointers, specs)]
            with np.errstate(all="ignore"):
                if op.on_host:
                    results = op.results_of(HOST, *map(device.to_host, arrays[:count]))
                else:
                    results = op.results_of(device.libraries, *arrays[:count])
                for array, result in zip(arrays[count:], results, strict=True):
                    array[...] = device.libraries.np.asarray(result)

        return Routine([], queue)

    def _kernel_call(self, op: KernelCall, *_: Spec) -> Routine:
        return Routine(*fused.plan(self._kernels, op.signature, op.count))

    def _lu(self, op: Lu, spec: Spec, *_: Spec) -> Routine:
        (count, n, _n), dtype, device = spec.shape, spec.dtype, self._device
        batched = _is_batched(count, n)

        def queue(a: Pointer, packed: Pointer, order: Pointer, sign: Pointer, codes: Pointer, *rest: Pointer) -> None:
            columns, findings, swaps, infos, extra = rest
            self._to_columns(spec, a, columns, findings, extra if batched else NULL, hermitian=False)
            self._launch(spec, "lift", columns, findings, count, n)
            if batched:
                device.blas.getrf_batched(dtype, n, extra.address, swaps.address, infos.address, count)
            else:
                for matrix, its_swaps, info in _items(count, columns, swaps, infos):
                    device.solver.getrf(dtype, n, matrix, extra, its_swaps, info)
            self._launch(spec, "finish_lu", columns, swaps, findings, packed, order, sign, codes, count, n)

        extra = count * _ADDRESS_BYTES if batched else device.solver.getrf_bytes(dtype, n)
        return Routine([spec.nbytes, count * _FINDINGS_BYTES, count * n * _INT_BYTES, count * _INT_BYTES, extra], queue)

    def _cholesky(self, op: CholeskyFactor, spec: Spec, *_: Spec) -> Routine:
        (count, n, _n), dtype, solver = spec.shape, spec.dtype, self._device.solver
        batched = _is_batched(count, n)

        def queue(a: Pointer, factor: Pointer, codes: Pointer, *rest: Pointer) -> None:
            columns, findings, infos, extra = rest
            self._to_columns(spec, a, columns, findings, extra if batched else NULL, hermitian=True)
            if batched:
                solver.potrf_batched(dtype, n, extra.address, infos.address, count)
            else:
                for matrix, info in _items(count, columns, infos):
                    solver.potrf(dtype, n, matrix, extra, info)
            self._launch(spec, "finish_cholesky", columns, infos, findings, factor, codes, count, n)

        extra = count * _ADDRESS_BYTES if batched else solver.potrf_bytes(dtype, n)
        return Routine([spec.nbytes, count * _FINDINGS_BYTES, count * _INT_BYTES, extra], queue)

    def _substitute(self, op: Substitute, t: Spec, spec: Spec, _: Spec) -> Routine:
        def queue(t: Pointer, b: Pointer, x: Pointer, lists: Pointer) -> None:
            self._solve(spec, t, b, NULL, x, lists, Solve(op.lower, op.adjoint, op.unit))

        return Routine([_list_bytes(spec)], queue)

    def _lu_solve(self, op: LuSolve, packed: Spec, order: Spec, spec: Spec, _: Spec) -> Routine:
        def queue(packed: Pointer, order: Pointer, b: Pointer, x: Pointer, lists: Pointer, unordered: Pointer) -> None:
            if op.adjoint:
                self._solve(
                    spec, packed, b, NULL, unordered, lists, *[each._replace(adjoint=True) for each in (_U, _L)]
                )
                self._launch(spec, "scatter_rows", unordered, order, x, *spec.shape)
            else:
                self._solve(spec, packed, b, order, x, lists, _L, _U)

        return Routine([_list_bytes(spec), spec.nbytes if op.adjoint else 0], queue)

    def _lu_inverse(self, op: LuInverse, spec: Spec, *_: Spec) -> Routine:
        def queue(packed: Pointer, order: Pointer, inverse: Pointer, lists: Pointer) -> None:
            self._solve(spec, packed, NULL, order, inverse, lists, _L, _U)

        return Routine([_list_bytes(spec)], queue)

    def _cholesky_inverse(self, op: CholeskyInverse, spec: Spec, _: Spec) -> Routine:
        def queue(factor: Pointer, inverse: Pointer, lists: Pointer) -> None:
            solves = [Solve(lower=True, adjoint=adjoint, unit=False) for adjoint in (False, True)]
            self._solve(spec, factor, NULL, NULL, inverse, lists, *solves)

        return Routine([_list_bytes(spec)], queue)

    def _qr(self, op: Qr, spec: Spec, q_spec: Spec, r_spec: Spec) -> Routine:
        (count, m, n), k, dtype, solver = spec.shape, q_spec.shape[2], spec.dtype, self._device.solver
        if fit := SharedMatrices.fit(dtype, (m, n), (m, k), (1, min(m, n))):

            def queue_kernel(*pointers: Pointer) -> None:
                function = self._kernels.function(Module("small_matrices.cu", dtype), "qr")
                arguments: list[Argument] = [*(Tensor(each, dtype) for each in pointers), count, fit.per_block, m, n, k]
                self._device.launch(function, ceil_div(count, fit.per_block), arguments, fit.shared_bytes)

            return Routine([], queue_kernel)

        step = m * max(n, k)  # Q takes the place of the matrix

        def queue(a: Pointer, q: Pointer, r: Pointer, *rest: Pointer) -> None:
            columns, scales, info, work = rest
            self._launch(spec, "to_columns", a, columns, NULL, NULL, count, m, n, step, 0)
            for matrix, its_scales in _items(count, columns, scales):
                solver.geqrf(dtype, m, n, matrix, its_scales, work, info.address)
            self._launch(r_spec, "from_columns", columns, r, count, m, step, k, n, 1)
            for matrix, its_scales in _items(count, columns, scales):
                solver.orgqr(dtype, (m, n, k), matrix, its_scales, work, info.address)
            self._launch(q_spec, "from_columns", columns, q, count, m, step, m, k, 0)

        sizes = [count * elements * dtype.itemsize for elements in (step, min(m, n))]
        return Routine([*sizes, _INT_BYTES, solver.qr_bytes(dtype, m, n, k)], queue)

    def _to_columns(
        self, spec: Spec, a: Pointer, columns: Pointer, findings: Pointer, matrices: Pointer, *, hermitian: bool
    ) -> None:
        count, n, _ = spec.shape
        self._device.zero(findings)
        self._launch(spec, "to_columns", a, columns, findings, matrices, count, n, n, n * n, int(hermitian))

    def _solve(
        self, spec: Spec, t: Pointer, b: Pointer, order: Pointer, x: Pointer, lists: Pointer, *solves: Solve
    ) -> None:
        """x ← b[order], and then each of the solves with t. A b of NULL is the identity."""
        (count, n, k), blas = spec.shape, self._device.blas
        self._launch(spec, "gather_rows", b, order, x, t, lists, count, n, k)
        for how in solves:
            if lists.nbytes:
                blas.trsm(spec.dtype, n, k, lists.address, lists.address + count * _ADDRESS_BYTES, how, count)
            else:
                for triangle, sides in _items(count, t, x):
                    blas.trsm(spec.dtype, n, k, triangle, sides, how)

    def _launch(self, spec: Spec, name: str, *arguments: Any) -> None:
        self._kernels.launch_over(spec.size, Module("factors.cu", spec.dtype), name, *arguments)


def borrowed_bytes(call: LibraryCall) -> int:
    """What a call takes from CuPy's own pool, or from the host."""
    if not isinstance(call.op, LibraryOp):
        return 0
    return call.op.temporaries * sum(each.address.buffer.nbytes for each in call.inputs + call.outputs)


def _is_batched(count: int, n: int) -> bool:
    """The batched routines are for many small matrices. They give one matrix only a small part of the GPU."""
    return count > (8 if n >= 64 else 1) and n * n <= count << 16


def _list_bytes(sides: Spec) -> int:
    """For the addresses of a solve's triangles and right-hand sides, if it is batched."""
    count, n, _ = sides.shape
    return 2 * count * _ADDRESS_BYTES if _is_batched(count, n) else 0


def _items(count: int, *stacks: Pointer) -> list[list[int]]:
    """The address of each item in each of some stacks, which fill their buffers."""
    return [[stack.address + item * (stack.nbytes // count) for stack in stacks] for item in range(count)]
