"""CuPy's cuBLAS and cuSOLVER, as far as the back end uses them: the same pointers and flags, given to SciPy's BLAS."""

import ctypes
import functools
from ctypes import c_void_p

import numpy as np

from gradwire_server.backends.cpu import blas
from tests.support.emulator.arrays import current_stream

DTYPES = {"s": np.dtype("f"), "d": np.dtype("d"), "c": np.dtype("F"), "z": np.dtype("D")}
OPS, SIDES, FILLS, DIAGONALS = (b"N", b"T", b"C"), (b"L", b"R"), (b"L", b"U"), (b"N", b"U")


class Binding:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, handle, *arguments):
        assert current_stream.get() is not None, "no stream is current"
        assert all(type(argument) is int for argument in arguments)
        self.calls.append((name, (handle, *arguments)))
        return ROUTINES[name[1:]](DTYPES[name[0]], *arguments)


def gemm_strided_batched(
    dtype, op_a, op_b, m, n, k, alpha, a, lda, step_a, b, ldb, step_b, beta, c, ldc, step_c, count
):
    assert lda >= (k if op_a else m)
    assert ldb >= (n if op_b else k)
    assert ldc >= m
    for item in range(count):
        at_a, at_b, at_c = (
            c_void_p(start + item * step * dtype.itemsize) for start, step in ((a, step_a), (b, step_b), (c, step_c))
        )
        flags, scale_ab, scale_c = (OPS[op_a], OPS[op_b]), c_void_p(alpha), c_void_p(beta)
        blas.call("gemm", dtype, *flags, m, n, k, scale_ab, at_a, lda, at_b, ldb, scale_c, at_c, ldc)


def trsm(dtype, side, fill, op, diagonal, m, n, alpha, a, lda, b, ldb):
    assert lda >= (n if side else m)
    assert ldb >= m
    flags = (SIDES[side], FILLS[fill], OPS[op], DIAGONALS[diagonal])
    blas.call("trsm", dtype, *flags, m, n, c_void_p(alpha), c_void_p(a), lda, c_void_p(b), ldb)


def trsm_batched(dtype, side, fill, op, diagonal, m, n, alpha, a_list, lda, b_list, ldb, count):
    pointers = ctypes.c_uint64 * count
    for a, b in zip(pointers.from_address(a_list), pointers.from_address(b_list), strict=True):
        trsm(dtype, side, fill, op, diagonal, m, n, alpha, a, lda, b, ldb)


def getrf(dtype, m, n, a, lda, work, swaps, info):
    blas.call("getrf", dtype, m, n, c_void_p(a), lda, c_void_p(swaps), c_void_p(info))


def getrf_batched(dtype, n, a_list, lda, swaps, info, count):
    for item, a in enumerate((ctypes.c_uint64 * count).from_address(a_list)):
        getrf(dtype, n, n, a, lda, None, swaps + 4 * n * item, info + 4 * item)


def potrf(dtype, fill, n, a, lda, work, work_size, info):
    blas.call("potrf", dtype, FILLS[fill], n, c_void_p(a), lda, c_void_p(info))


def potrf_batched(dtype, fill, n, a_list, lda, info, count):
    for item, a in enumerate((ctypes.c_uint64 * count).from_address(a_list)):
        potrf(dtype, fill, n, a, lda, None, 0, info + 4 * item)


ROUTINES = {
    "gemmStridedBatched": gemm_strided_batched,
    "trsm": trsm,
    "trsmBatched": trsm_batched,
    "getrf": getrf,
    "getrfBatched": getrf_batched,
    "getrf_bufferSize": lambda dtype, m, n, a, lda: 64,
    "potrf": potrf,
    "potrfBatched": potrf_batched,
    "potrf_bufferSize": lambda dtype, fill, n, a, lda: 64,
}
