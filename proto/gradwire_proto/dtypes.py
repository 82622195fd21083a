"""The element types, and how they combine and round."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# A tensor's contents, flat and as bytes. Passing these around costs far less than making arrays of them.
Contents: TypeAlias = bytes | memoryview

BOOL: DType = np.dtype(bool)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

HALF = (FLOAT16, BFLOAT16)
REAL = (*HALF, FLOAT32, FLOAT64)
COMPLEX = (COMPLEX64, COMPLEX128)
INEXACT = REAL + COMPLEX
EXACT: tuple[DType, ...] = tuple(np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))
ALL = INEXACT + EXACT

# The types that arithmetic is done in.
COMPUTE = (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)


def compute_dtype(*dtypes: DType) -> DType:
    """The narrowest of float32, float64, complex64 and complex128 that holds all of `dtypes`."""
    double = FLOAT64 in dtypes or COMPLEX128 in dtypes
    if COMPLEX64 in dtypes or COMPLEX128 in dtypes:
        return COMPLEX128 if double else COMPLEX64
    return FLOAT64 if double else FLOAT32


def real_dtype(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def epsilon(dtype: DType) -> float:
    return 2.0**-7 if dtype == BFLOAT16 else float(np.finfo(dtype).eps)


def contents_of(array: Array) -> memoryview:
    """A view of a C-contiguous array, and a copy of any other."""
    return array.ravel().view(np.uint8).data


def round_into(target: Array, values: Array) -> None:
    """Assign `values` to `target`, rounding once."""
    if target.dtype == BFLOAT16 and values.dtype.itemsize >= 4 and values.dtype != FLOAT32:
        values = _round_to_odd(values)
    np.copyto(target, values, casting="unsafe")


def _round_to_odd(values: Array) -> Array:
    # ml_dtypes reaches bfloat16 by way of float32, which rounds twice. Truncating to float32 and
    # setting the last bit of whatever was inexact makes the second rounding the only one that counts.
    nearest = values.astype(FLOAT32)
    inexact = (nearest != values) & np.isfinite(nearest)
    truncated = nearest.view(np.uint32) - (inexact & (np.abs(nearest) > np.abs(values)))
    return np.asarray(truncated | inexact).view(FLOAT32)
