"""LU, Cholesky and QR, over cuSOLVER, cuBLAS's batched LU and the kernels of factors.cu."""

from gradwire_graph.ops.factorisations import CholeskyFactor, Lu
from gradwire_graph.ops.linalg import Qr
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.device import Argument, Tensor
from gradwire_server.backends.cuda.geometry import SharedMatrices, ceil_div
from gradwire_server.backends.cuda.library.routine import ADDRESS_BYTES, INT_BYTES, Routine, is_batched, items, tiled
from gradwire_server.backends.cuda.pointer import NULL, Pointer
from gradwire_server.backends.cuda.sources import SWAPS_PER_RUN, Module

# As in factors.cu.
_FINDINGS_BYTES = 8
_PLAIN, _HERMITIAN, _LIFTED = range(3)


def lu(kernels: HandWritten, op: Lu, spec: Spec, *_: Spec) -> Routine:
    (count, n, _n), dtype, device = spec.shape, spec.dtype, kernels.device
    launch, batched = tiled(kernels, "factors.cu", dtype), is_batched(count, n)
    later_runs = ceil_div(n, SWAPS_PER_RUN) - 1

    def queue(a: Pointer, packed: Pointer, order: Pointer, sign: Pointer, codes: Pointer, *rest: Pointer) -> None:
        columns, findings, swaps, tables, infos, extra = rest
        device.zero(findings)
        launch("to_columns", spec.size, a, columns, findings, extra if batched else NULL, count, n, n, n * n, _LIFTED)
        launch("unlift", spec.size, a, columns, findings, count, n)
        if batched:
            device.blas.getrf_batched(dtype, n, extra.address, swaps.address, infos.address, count)
        else:
            for matrix, its_swaps, info in items(count, columns, swaps, infos):
                device.solver.getrf(dtype, n, matrix, extra, its_swaps, info)
        if later_runs:
            launch("trace_swaps", count * later_runs * n, swaps, tables, count, later_runs, n)
        results = packed, order, sign, codes
        launch("finish_lu", spec.size, columns, swaps, tables, findings, *results, count, later_runs, n)

    swaps = count * n * INT_BYTES
    extra = count * ADDRESS_BYTES if batched else device.solver.getrf_bytes(dtype, n)
    return Routine([spec.nbytes, count * _FINDINGS_BYTES, swaps, later_runs * swaps, count * INT_BYTES, extra], queue)


def cholesky(kernels: HandWritten, op: CholeskyFactor, spec: Spec, *_: Spec) -> Routine:
    (count, n, _n), dtype, solver = spec.shape, spec.dtype, kernels.device.solver
    launch, batched = tiled(kernels, "factors.cu", dtype), is_batched(count, n)

    def queue(a: Pointer, factor: Pointer, codes: Pointer, *rest: Pointer) -> None:
        columns, findings, infos, extra = rest
        kernels.device.zero(findings)
        matrices = extra if batched else NULL
        launch("to_columns", spec.size, a, columns, findings, matrices, count, n, n, n * n, _HERMITIAN)
        if batched:
            solver.potrf_batched(dtype, n, matrices.address, infos.address, count)
        else:
            for matrix, info in items(count, columns, infos):
                solver.potrf(dtype, n, matrix, extra, info)
        launch("finish_cholesky", spec.size, columns, infos, findings, factor, codes, count, n)

    extra = count * ADDRESS_BYTES if batched else solver.potrf_bytes(dtype, n)
    return Routine([spec.nbytes, count * _FINDINGS_BYTES, count * INT_BYTES, extra], queue)


def qr_in_shared_memory(dtype: DType, m: int, n: int, q_columns: int) -> SharedMatrices | None:
    return SharedMatrices.fit(dtype, (m, n), (m, q_columns), (1, min(m, n)))


def qr(kernels: HandWritten, op: Qr, spec: Spec, q_spec: Spec, r_spec: Spec) -> Routine:
    (count, m, n), k, dtype, solver = spec.shape, q_spec.shape[2], spec.dtype, kernels.device.solver
    if fit := qr_in_shared_memory(dtype, m, n, k):

        def queue_kernel(*pointers: Pointer) -> None:
            function = kernels.function(Module("small_matrices.cu", dtype), "qr")
            arguments: list[Argument] = [*(Tensor(each, dtype) for each in pointers), count, fit.per_block, m, n, k]
            kernels.device.launch(function, ceil_div(count, fit.per_block), arguments, fit.shared_bytes)

        return Routine([], queue_kernel)

    launch = tiled(kernels, "factors.cu", dtype)
    step = m * max(n, k)  # Q takes the place of the matrix

    def queue(a: Pointer, q: Pointer, r: Pointer, *rest: Pointer) -> None:
        columns, scales, info, work = rest
        launch("to_columns", spec.size, a, columns, NULL, NULL, count, m, n, step, _PLAIN)
        for matrix, its_scales in items(count, columns, scales):
            solver.geqrf(dtype, m, n, matrix, its_scales, work, info.address)
        launch("from_columns", r_spec.size, columns, r, count, m, step, k, n, 1)
        for matrix, its_scales in items(count, columns, scales):
            solver.orgqr(dtype, (m, n, k), matrix, its_scales, work, info.address)
        launch("from_columns", q_spec.size, columns, q, count, m, step, m, k, 0)

    sizes = [count * elements * dtype.itemsize for elements in (step, min(m, n))]
    return Routine([*sizes, INT_BYTES, solver.qr_bytes(dtype, m, n, k)], queue)
