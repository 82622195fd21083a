"""BLAS and LAPACK routines by address. SciPy's Python wrappers would copy views and hold the GIL."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from gradwire_proto.dtypes import Array, DType

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_pack_integer = struct.Struct("i").pack
# Cython exports each function as a capsule, which gives its pointer only to a caller that knows the capsule's name.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(routine: str, dtype: DType, *arguments: bytes | int | ctypes.c_void_p | Array) -> None:
    """Call a Fortran routine. Flags are bytes, sizes are integers, and an array stands for its address."""
    _routine(routine, dtype, len(arguments))(*map(_by_reference, arguments))


def call_each(routine: str, stack: Array, *arguments: bytes | int | Array) -> None:
    """Call a routine once for each matrix of `stack`, and in its dtype.

    An argument with two or more axes is a stack too, and gives each call its own item. The others are shared.
    """
    count = len(stack)
    if count == 1:
        call(routine, stack.dtype, *arguments)
        return
    columns: list[Iterable[object]] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray) and argument.ndim > 1:
            columns.append(itertools.count(argument.ctypes.data, argument.strides[0]))
        else:
            columns.append(itertools.repeat(_by_reference(argument)))
    function = _routine(routine, stack.dtype, len(arguments))
    for row in itertools.islice(zip(*columns, strict=True), count):
        function(*row)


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
    flags, dtype = (b"C" if adjoint_b else b"N", b"C" if adjoint_a else b"N"), c.dtype
    operands = b, _row_step(b), a, _row_step(a)
    call("gemm", dtype, *flags, n, m, k, scalar(alpha, dtype), *operands, scalar(beta, dtype), c, _row_step(c))


def solve_triangular(t: Array, x: Array, lower: bool, adjoint: bool, unit: bool) -> None:
    """x ← t⁻¹ x or t⁻ᴴ x, for row-major matrices whose rows may be spaced apart."""
    triangular("trsm", t, x, lower, adjoint, unit, right=False)


def triangular(routine: str, t: Array, x: Array, lower: bool, adjoint: bool, unit: bool, right: bool) -> None:
    """Multiply ("trmm") or divide ("trsm") x by t or tᴴ, from the left or the right. Both are row-major."""
    # Fortran sees the transposes: t has its other triangle there, and stands on the other side.
    flags = b"L" if right else b"R", b"U" if lower else b"L", b"C" if adjoint else b"N", b"U" if unit else b"N"
    call(routine, x.dtype, *flags, *x.shape[::-1], scalar(1, x.dtype), t, _row_step(t), x, _row_step(x))


def gram(c: Array, a: Array, alpha: float, beta: float) -> None:
    """The lower triangle of c ← alpha·a·aᴴ + beta·c, for row-major matrices whose rows may be spaced apart."""
    routine, real = "herk" if c.dtype.kind == "c" else "syrk", c.real.dtype
    call(
        routine,
        c.dtype,
        b"U",
        b"C",
        *a.shape,
        scalar(alpha, real),
        a,
        _row_step(a),
        scalar(beta, real),
        c,
        _row_step(c),
    )


@functools.lru_cache(maxsize=64)
def scalar(value: float, dtype: DType) -> bytes:
    """A number in the form that `call` takes."""
    return np.array(value, dtype).tobytes()


def _row_step(matrix: Array) -> int:
    return max(matrix.strides[0] // matrix.itemsize, matrix.shape[1])


def _by_reference(argument: bytes | int | ctypes.c_void_p | Array) -> object:
    if isinstance(argument, int):
        return _pack_integer(argument)  # ctypes passes bytes by address, and they are quicker to make than a c_int
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument


@functools.cache
def address(routine: str, dtype: DType) -> int:
    name = _PREFIXES[dtype.char] + routine
    module = cython_blas if name in cython_blas.__pyx_capi__ else cython_lapack
    capsule = module.__pyx_capi__[name]
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


@functools.cache
def _routine(routine: str, dtype: DType, arity: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(address(routine, dtype))
