"""Launches of the fused kernels: optional fast paths that do a batch's whole gradient at once.

Each takes the device, the signature and the number of items, then the inputs, results and faults. It
returns False, having done nothing, if the batch is one for the formula.
"""

from collections.abc import Callable

import numpy as np

from gradwire_server.backends.cuda.device import Device, Tensor
from gradwire_server.backends.cuda.geometry import SharedMatrices, Teams, ceil_div, grid_for
from gradwire_server.backends.cuda.sources import MASKS, PARTIAL_BYTES, THREADS, Module
from gradwire_server.ops import qr
from gradwire_server.ops.layout import Signature

# Past this order cuBLAS's register tiles beat a kernel that reads both operands from shared memory.
_MAX_INVERSE_ORDER = 32
_COPY_TILE_BYTES = 16 << 10
_BYTE = np.dtype(np.uint8)
_ALL, _PEAK, _TOTAL, _WRITE = range(4)  # the stages in reductions.cu


def _inverse(device: Device, signature: Signature, count: int, *tensors: Tensor) -> bool:
    n = signature.results[0].shape[0]
    fit = SharedMatrices.fit(signature.compute, *[(n, n)] * 3)
    if fit is None or n > _MAX_INVERSE_ORDER:
        return False
    module, blocks = Module("small_matrices.cu", signature.compute), ceil_div(count, fit.per_block)
    device.launch(module, "inverse_grad", blocks, [*tensors, count, fit.per_block, n], fit.shared_bytes)
    return True


def _qr(device: Device, signature: Signature, count: int, *tensors: Tensor) -> bool:
    m, n = signature.results[0].shape
    k = min(m, n)
    fit = SharedMatrices.fit(signature.compute, *[(m, k), (k, n), (k, k)] * 2)
    if fit is None or not qr.is_reduced(signature):
        return False
    q, r, dq, dr, _, da, faults = tensors
    arguments = (q, r, dq, dr, da, faults, count, fit.per_block, m, n, qr.pivots_needed(signature))
    module, blocks = Module("small_matrices.cu", signature.compute), ceil_div(count, fit.per_block)
    device.launch(module, "qr_grad", blocks, arguments, fit.shared_bytes)
    return True


def _lu_unpack(device: Device, signature: Signature, count: int, *tensors: Tensor) -> bool:
    item = signature.results[0]
    blocks = grid_for(device, count * item.size)
    device.launch(MASKS, "lu_unpack_grad", blocks, [*tensors, item.dtype.itemsize, count, *item.shape])
    return True


def _fill_diagonal(device: Device, signature: Signature, count: int, *tensors: Tensor) -> bool:
    item = signature.results[0]
    sizes = (item.dtype.itemsize, _COPY_TILE_BYTES, count, item.size, *signature.params)
    device.launch(MASKS, "fill_diagonal_grad", ceil_div(count * item.nbytes, _COPY_TILE_BYTES), [*tensors, *sizes])
    return True


def _reduce(device: Device, signature: Signature, count: int, x: Tensor, g: Tensor, dx: Tensor) -> bool:
    (kind,), item = signature.params, signature.results[0]
    module, sizes = Module("reductions.cu", signature.compute), (count, *item.shape)
    if kind == "sum":
        device.launch(MASKS, "sum_grad", grid_for(device, count * item.size), [g, dx, item.dtype.itemsize, *sizes])
    elif kind == "mean":
        device.launch(module, "mean_grad", grid_for(device, count * item.size), [g, dx, *sizes])
    else:
        width, team, segments, blocks = Teams.of(device, *sizes)
        peaks = totals = Tensor(None, _BYTE)
        if segments > 1:
            partials = device.xp.empty((2, count * item.shape[1] * segments * PARTIAL_BYTES), _BYTE)
            peaks, totals = Tensor(partials[0], _BYTE), Tensor(partials[1], _BYTE)
        for stage in (_PEAK, _TOTAL, _WRITE) if segments > 1 else (_ALL,):
            arguments: list[Tensor | int] = [x, g, dx, peaks, totals, *sizes, width, team, segments, stage]
            device.launch(module, f"{kind}_grad", blocks, arguments, THREADS * PARTIAL_BYTES)
    return True


FUSED: dict[str, Callable[..., bool]] = {
    "inverse_grad": _inverse,
    "lu_unpack_grad": _lu_unpack,
    "qr_grad": _qr,
    "reduce_grad": _reduce,
    "fill_diagonal_grad": _fill_diagonal,
}
