"""The hand-written kernels of the gradient calls: optional fast paths that do a batch's whole gradient at once."""

from collections.abc import Callable, Sequence

from gradwire_proto.dtypes import INT32
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.device import Argument, Tensor
from gradwire_server.backends.cuda.geometry import MAX_RESIDENT_BLOCKS, SharedMatrices, ceil_div, teams_for
from gradwire_server.backends.cuda.pointer import NULL, Pointer
from gradwire_server.backends.cuda.sources import MASKS, PACK_BYTES, PARTIAL_BYTES, THREADS, Module
from gradwire_server.ops import qr
from gradwire_server.ops.layout import Signature

# Past this order cuBLAS's register tiles beat a kernel that reads both operands from shared memory.
_MAX_INVERSE_ORDER = 32
_COPY_TILE_BYTES = 16 << 10
_ALL, _PEAK, _TOTAL, _WRITE = range(4)  # the stages in reductions.cu


def has_kernel(signature: Signature) -> bool:
    if signature.op in ("inverse_grad", "qr_grad"):
        return _shared_matrices(signature) is not None
    return signature.op in FUSED


def plan(kernels: HandWritten, signature: Signature, count: int) -> tuple[Sequence[int], Callable[..., None]]:
    """The sizes of a batch's temporaries, and a function that queues it.

    That takes the inputs that are present, the results, the fault codes if there are any, and the temporaries.
    """
    temporaries = [_partial_bytes(kernels, signature, count)] * 2 if _sweeps(signature) else []

    def queue(*pointers: Pointer) -> None:
        given = iter(pointers)
        specs = signature.inputs + signature.results
        tensors = [Tensor(next(given), spec.dtype) if spec else Tensor(NULL, signature.compute) for spec in specs]
        FUSED[signature.op](kernels, signature, count, *tensors, *[Tensor(each, INT32) for each in given])

    return temporaries, queue


def _shared_matrices(signature: Signature) -> SharedMatrices | None:
    m, n = signature.results[0].shape
    if signature.op == "inverse_grad":
        return SharedMatrices.fit(signature.compute, *[(n, n)] * 3) if n <= _MAX_INVERSE_ORDER else None
    k = min(m, n)
    return SharedMatrices.fit(signature.compute, *[(m, k), (k, n), (k, k)] * 2) if qr.is_reduced(signature) else None


def _launch_small(
    kernels: HandWritten, signature: Signature, count: int, tensors: Sequence[Tensor], *sizes: int
) -> None:
    fit = _shared_matrices(signature)
    assert fit is not None
    function = kernels.function(Module("small_matrices.cu", signature.compute), signature.op)
    arguments: list[Argument] = [*tensors, count, fit.per_block, *sizes]
    kernels.device.launch(function, ceil_div(count, fit.per_block), arguments, fit.shared_bytes)


def _inverse(kernels: HandWritten, signature: Signature, count: int, *tensors: Tensor) -> None:
    _launch_small(kernels, signature, count, tensors, signature.results[0].shape[0])


def _qr(kernels: HandWritten, signature: Signature, count: int, *tensors: Tensor) -> None:
    q, r, dq, dr, _, da, faults = tensors
    sizes = (*signature.results[0].shape, qr.pivots_needed(signature))
    _launch_small(kernels, signature, count, (q, r, dq, dr, da, faults), *sizes)


def _lu_unpack(kernels: HandWritten, signature: Signature, count: int, *tensors: Tensor) -> None:
    item = signature.results[0]
    kernels.launch_over(count * item.size, MASKS, "lu_unpack_grad", *tensors, item.dtype.itemsize, count, *item.shape)


def _fill_diagonal(kernels: HandWritten, signature: Signature, count: int, *tensors: Tensor) -> None:
    item, function = signature.results[0], kernels.function(MASKS, "fill_diagonal_grad")
    sizes = (item.dtype.itemsize, _COPY_TILE_BYTES, count, item.size, *signature.params)
    kernels.device.launch(function, ceil_div(count * item.nbytes, _COPY_TILE_BYTES), [*tensors, *sizes])


def _reduce(kernels: HandWritten, signature: Signature, count: int, *tensors: Tensor) -> None:
    (kind,), item, (_, g, dx, *_) = signature.params, signature.results[0], tensors
    module, (reduced, inner) = Module("reductions.cu", signature.compute), item.shape
    if kind == "sum":
        kernels.launch_over(count * item.size, MASKS, "sum_grad", g, dx, item.dtype.itemsize, count, reduced, inner)
    elif kind == "mean":
        kernels.launch_over(count * item.size, module, "mean_grad", g, dx, count, reduced, inner)
    else:
        function = kernels.function(module, f"{kind}_{'rows' if inner == 1 else 'columns'}_grad")
        size, segments, blocks = _teams(function.wave, signature, count)
        for stage in (_PEAK, _TOTAL, _WRITE) if segments > 1 else (_ALL,):
            arguments: list[Argument] = [*tensors, count, reduced, inner, size, segments, stage]
            kernels.device.launch(function, blocks, arguments, THREADS * PARTIAL_BYTES)


def _sweeps(signature: Signature) -> bool:
    return signature.op == "reduce_grad" and signature.params[0] not in ("sum", "mean")


def _teams(wave: int, signature: Signature, count: int) -> tuple[int, int, int]:
    (reduced, inner), lanes = signature.results[0].shape, PACK_BYTES // signature.compute.itemsize
    if inner == 1:
        return teams_for(wave, count, ceil_div(reduced, lanes), lanes, along_rows=True)
    return teams_for(wave, count * ceil_div(inner, lanes), reduced, lanes, along_rows=False)


def _partial_bytes(kernels: HandWritten, signature: Signature, count: int) -> int:
    """For a value of each slice and segment. No kernel has more segments than one whose blocks fill the GPU."""
    _, segments, _ = _teams(MAX_RESIDENT_BLOCKS * kernels.device.multiprocessors, signature, count)
    return count * signature.results[0].shape[1] * segments * PARTIAL_BYTES if segments > 1 else 0


FUSED: dict[str, Callable[..., None]] = {
    "inverse_grad": _inverse,
    "lu_unpack_grad": _lu_unpack,
    "qr_grad": _qr,
    "reduce_grad": _reduce,
    "fill_diagonal_grad": _fill_diagonal,
}
