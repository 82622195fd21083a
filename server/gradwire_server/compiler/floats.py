"""Work on the bits of floats: the 16-bit formats, which kernels hold as uint16, and powers of two."""

import numpy as np

from gradwire_proto.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, DType
from gradwire_server.compiler.scalars import Builder, Operand, Scalar, where

UINT16: DType = np.dtype(np.uint16)
_UINT32: DType = np.dtype(np.uint32)
# float32's exponent has a bias of 127, and float16's of 15. Its mantissa is 13 bits longer.
_BIAS_GAP = 112
# Any subnormal number is normal after so many doublings.
_BOOST = 64


class Half(Scalar):
    """A 16-bit number as float32. It remembers its bits, so one that is only moved keeps them all, at no cost."""

    __slots__ = "encoded", "format"

    def __init__(self, value: Scalar, encoded: Scalar, dtype: DType) -> None:
        super().__init__(value.builder, value.number, value.dtype)
        self.encoded, self.format = encoded, dtype

    def chosen(self, condition: Scalar, other: Operand) -> Scalar:
        if isinstance(other, Half) and other.format == self.format:
            return decode(where(condition, self.encoded, other.encoded), self.format)
        if other == 0:
            return decode(where(condition, self.encoded, 0), self.format)
        return super().chosen(condition, other)


def half_constant(builder: Builder, value: float, dtype: DType) -> Half:
    bits = builder.constant(np.array(value, dtype).view(UINT16).item(), UINT16)
    return Half(builder.constant(value, FLOAT32), bits, dtype)


def decode(bits: Scalar, dtype: DType) -> Half:
    return Half(_as_float32(bits, dtype), bits, dtype)


def _as_float32(bits: Scalar, dtype: DType) -> Scalar:
    bits = bits.astype(_UINT32)
    if dtype == BFLOAT16:
        return (bits << 16).view(FLOAT32)
    size = (bits & 0x7FFF) << 13
    finite = (size.view(FLOAT32) * 2.0**_BIAS_GAP).bits()
    return (where(size < 0x7C00 << 13, finite, size | 0x7F800000) | ((bits & 0x8000) << 16)).view(FLOAT32)


def encode(x: Scalar, dtype: DType) -> Scalar:
    """The bits of the nearest 16-bit number, with ties to even."""
    if isinstance(x, Half) and x.format == dtype:
        return x.encoded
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
    signed = np.dtype(f"i{x.dtype.itemsize}")
    field = (abs(_made_normal(x)).bits() >> info.nmant).view(signed)
    bias = where(_is_subnormal(x), info.minexp - _BOOST, field.like(info.minexp))
    return where(_is_regular(x), field + bias, 0).astype(INT32)


def mantissa(x: Scalar) -> Scalar:
    """The fraction that `frexp` gives, or ±1 if there is none. It is x with the exponent of 1/2."""
    sign_and_fraction = 1 << (8 * x.dtype.itemsize - 1) | (1 << np.finfo(x.dtype).nmant) - 1
    fraction = ((_made_normal(x).bits() & sign_and_fraction) | x.like(0.5).bits()).view(x.dtype)
    return where(_is_regular(x), fraction, where(x < 0, -1, x.like(1)))


def ldexp(x: Scalar, power: Scalar) -> Scalar:
    """In three steps, of which the last takes all that it can. So if another one rounds, the result is 0 or inf."""
    limit = np.finfo(x.dtype).maxexp - 3
    power = _clipped(power, 3 * limit)  # further out, every result is 0 or inf
    half_of_excess = (power - _clipped(power, limit)) >> 1
    factor = _two_to(half_of_excess, x.dtype)
    return x * factor * factor * _two_to(power - half_of_excess * 2, x.dtype)


def _clipped(x: Scalar, limit: int) -> Scalar:
    return x.apply("maximum", -limit).apply("minimum", limit)


def _is_regular(x: Scalar) -> Scalar:
    return x.isfinite() & (abs(x) > 0)


def _is_subnormal(x: Scalar) -> Scalar:
    return abs(x) < float(np.finfo(x.dtype).tiny)


def _made_normal(x: Scalar) -> Scalar:
    return where(_is_subnormal(x), x * 2.0**_BOOST, x)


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
