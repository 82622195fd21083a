"""Chooses a matrix kernel by size, and shares a batch among threads."""

import functools
from types import ModuleType

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels import large_matrices, small_matrices, tiny_matrices
from gradwire_server.backends.cpu.kernels.base import INDEX, Kernel, Recipe, allocating, at, compiled, reads, writes
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops import qr
from gradwire_server.ops.layout import Signature

_MAX_TINY_SIDE = 15  # the shorter one
_MAX_TINY_ELEMENTS = 512
_MAX_SMALL_ELEMENTS = 160 * 160  # past this, BLAS is faster
_RUN_BYTES = 1 << 20  # less is not worth waking a thread for
_CHECKED_BYTES = 1 << 16  # of R, whose pivots are checked while it is still in cache

_LARGE_INVERSE = Recipe(lambda: large_matrices.inverse_grad)
_LARGE_QR = Recipe(lambda: large_matrices.qr_grad)
_LARGE_CHOLESKY = Recipe(lambda: large_matrices.cholesky_grad)


def _family(signature: Signature) -> ModuleType | None:
    item = signature.results[0]
    if min(item.shape) <= _MAX_TINY_SIDE and item.size <= _MAX_TINY_ELEMENTS:
        return tiny_matrices
    return small_matrices if item.size <= _MAX_SMALL_ELEMENTS else None


def choose_inverse(signature: Signature) -> Recipe:
    family = _family(signature)
    return Recipe(_build_inverse, (family, signature.compute)) if family else _LARGE_INVERSE


def choose_qr(signature: Signature) -> Recipe | None:
    family = _family(signature)
    if not qr.is_reduced(signature):
        return None
    return Recipe(_build_qr, (family, signature.compute)) if family else _LARGE_QR


def choose_cholesky(signature: Signature) -> Recipe | None:
    return None if _family(signature) else _LARGE_CHOLESKY


def _build_inverse(family: ModuleType, dtype: DType) -> Kernel:
    inverse_grad = compiled(*[reads(dtype, 1)] * 2, writes(dtype, 1), *[INDEX] * 3)(family.inverse_for(dtype))

    def kernel(pool: Pool, signature: Signature, y: Array, dy: Array, da: Array) -> None:
        run = functools.partial(inverse_grad, y.ravel(), dy.ravel(), da.ravel(), da.shape[1])
        pool.share(len(da), _RUN_BYTES // signature.bytes_moved, run)

    return kernel


def _build_qr(family: ModuleType, dtype: DType) -> Kernel:
    absent, gradients = np.empty(0, dtype), allocating(family.qr_for(dtype))

    @compiled(*[reads(dtype, 1)] * 4, writes(dtype, 1), writes(np.dtype(np.int32), 1), *[INDEX] * 5)
    def qr_grad(
        q: Array,
        r: Array,
        dq: Array,
        dr: Array,
        da: Array,
        faults: Array,
        m: int,
        n: int,
        j: int,
        first: int,
        last: int,
    ) -> None:
        elements = min(m, n) * n
        step = max(64, _CHECKED_BYTES // (elements * r.itemsize) // 64 * 64)
        for start in range(first, last, step):
            gradients(q, r, dq, dr, da, m, n, j, start, min(start + step, last))
            for item in range(start, min(start + step, last)):
                for pivot in range(j - 1, -1, -1):
                    if r[at(item * elements + pivot * (n + 1))] == 0:
                        faults[at(item)] = pivot + 1

    def kernel(pool: Pool, signature: Signature, *arrays: Array | None) -> None:
        q, r, dq, dr, _, da, faults = (absent if array is None else array.ravel() for array in arrays)
        sizes = (*signature.results[0].shape, qr.pivots_needed(signature))
        run = functools.partial(qr_grad, q, r, dq, dr, da, faults, *sizes)
        pool.share(len(faults), _RUN_BYTES // signature.bytes_moved, run)

    return kernel
