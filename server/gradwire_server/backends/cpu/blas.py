"""BLAS and LAPACK routines by address. SciPy's Python wrappers would copy views and hold the GIL."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas, cython_lapack

from gradwire_proto.dtypes import Array, DType

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


def call(routine: str, dtype: DType, *arguments: bytes | int | ctypes.c_void_p | Array) -> None:
    """Call a Fortran routine. Flags are bytes, sizes are integers, and an array stands for its address."""
    _routine(_PREFIXES[dtype.char] + routine, len(arguments))(*map(_by_reference, arguments))


def matmul(c: Array, a: Array, b: Array, adjoint_a: bool, adjoint_b: bool, alpha: float, beta: float) -> None:
    """c ← alpha·a·b + beta·c, for row-major matrices whose rows may be spaced apart."""
    if beta == 0 and c.dtype.kind == "f":
        # NumPy needs no copy for these, and its build of OpenBLAS measured about 8% faster than SciPy's.
        with np.errstate(all="ignore"):
            np.matmul(a.T if adjoint_a else a, b.T if adjoint_b else b, out=c)
            if alpha != 1:
                c *= alpha
        return
    # Fortran sees the transposes, so the operands change places.
    (m, n), k = c.shape, a.shape[0 if adjoint_a else 1]
    flags, scalars = [b"C" if adjoint else b"N" for adjoint in (adjoint_b, adjoint_a)], np.array([alpha, beta], c.dtype)
    call("gemm", c.dtype, *flags, n, m, k, scalars, b, _row_step(b), a, _row_step(a), scalars[1:], c, _row_step(c))


def divide_by_adjoint(b: Array, r: Array) -> None:
    """b ← b·r⁻ᴴ, for row-major matrices whose rows may be spaced apart."""
    # Fortran sees the transposes: r is lower triangular there, and stands on the left.
    rows, k = b.shape
    one = np.ones(1, b.dtype)
    call("trsm", b.dtype, b"L", b"L", b"C", b"N", k, rows, one, r, _row_step(r), b, _row_step(b))


def solve_triangular(t: Array, x: Array, lower: bool, adjoint: bool, unit: bool) -> None:
    """x ← t⁻¹ x or t⁻ᴴ x, for row-major matrices whose rows may be spaced apart."""
    # Fortran sees the transposes: t has its other triangle there, and stands on the right.
    flags = b"R", b"U" if lower else b"L", b"C" if adjoint else b"N", b"U" if unit else b"N"
    call("trsm", x.dtype, *flags, *x.shape[::-1], np.ones(1, x.dtype), t, _row_step(t), x, _row_step(x))


def _row_step(matrix: Array) -> int:
    return max(matrix.strides[0] // matrix.itemsize, matrix.shape[1])


def _by_reference(argument: bytes | int | ctypes.c_void_p | Array) -> object:
    if isinstance(argument, int):
        return ctypes.byref(ctypes.c_int(argument))
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument


@functools.cache
def _routine(name: str, arity: int) -> Callable[..., None]:
    module = cython_lapack if name.endswith("trf") else cython_blas
    address = get_cython_function_address(module.__name__, name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(address)
