"""Work on the bits of floats: the 16-bit formats, which kernels hold as uint16, and powers of two."""

import numpy as np

from gradwire_proto.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, DType
from gradwire_server.compiler.scalars import Scalar, where

UINT16: DType = np.dtype(np.uint16)
_UINT32: DType = np.dtype(np.uint32)
# float32's exponent has a bias of 127, and float16's of 15. Its mantissa is 13 bits longer.
_BIAS_GAP = 112


def decode(bits: Scalar, dtype: DType) -> Scalar:
    """A 16-bit number as float32."""
    bits = bits.astype(_UINT32)
    if dtype == BFLOAT16:
        return (bits << 16).view(FLOAT32)
    size = (bits & 0x7FFF) << 13
    finite = (size.view(FLOAT32) * 2.0**_BIAS_GAP).bits()
    return (where(size < 0x7C00 << 13, finite, size | 0x7F800000) | ((bits & 0x8000) << 16)).view(FLOAT32)


def encode(x: Scalar, dtype: DType) -> Scalar:
    """The bits of the nearest 16-bit number, with ties to even."""
    x = x if x.dtype == FLOAT32 else _round_to_odd(x.astype(FLOAT64))
    if dtype == BFLOAT16:
        return where(x.isnan(), 0x7FC0, _drop_bits(x.bits(), 16)).astype(UINT16)
    size = abs(x)
    normal = _drop_bits(size.bits() - (_BIAS_GAP << 23), 13)
    # Beside 0.5, a float32's last bit is worth the least float16, so the addition does the rounding.
    subnormal = (size + 0.5).bits() - size.like(0.5).bits()
    bits = where(size < 2.0**-14, subnormal, where(size < 2.0**16, normal, 0x7C00))
    return (where(x.isnan(), 0x7E00, bits) | ((x.bits() >> 16) & 0x8000)).astype(UINT16)


def exponent(x: Scalar) -> Scalar:
    """The power of two that `frexp` gives."""
    info = np.finfo(x.dtype)
    subnormal = abs(x) < float(info.tiny)
    field = (abs(where(subnormal, x * 2.0**64, x)).bits() >> info.nmant).astype(INT32)
    power = where(subnormal, field - 64, field) + info.minexp
    return where(x.isfinite() & ~x.equals(0), power, 0)


def ldexp(x: Scalar, power: Scalar) -> Scalar:
    """In up to three steps. The first two stop short of the subnormals, so only the last one rounds."""
    info = np.finfo(x.dtype)
    least, most = info.minexp, info.maxexp - 1
    for _ in range(2):
        step = where(power > most, most, where(power < least, least + info.nmant + 1, power.like(0)))
        x, power = x * _two_to(step, x.dtype), power - step
    return x * _two_to(power.apply("maximum", least).apply("minimum", most), x.dtype)


def _two_to(power: Scalar, dtype: DType) -> Scalar:
    info = np.finfo(dtype)
    return ((power + (info.maxexp - 1)).astype(np.dtype(f"i{dtype.itemsize}")) << info.nmant).view(dtype)


def _drop_bits(bits: Scalar, count: int) -> Scalar:
    """Shifts right, rounding to nearest with ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def _round_to_odd(x: Scalar) -> Scalar:
    """A float32 whose last bit is set if any was lost, so that rounding it again is the same as rounding once."""
    nearest = x.astype(FLOAT32)
    back = nearest.astype(FLOAT64)
    truncated = where(abs(back) > abs(x), nearest.bits() - 1, nearest.bits())
    return where(nearest.isfinite() & ~back.equals(x), truncated | 1, nearest.bits()).view(FLOAT32)
