"""Scalar functions for kernels, made for one dtype each. None calls libm, so loops over them vectorise."""

import decimal
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from gradwire_proto.dtypes import DType
from gradwire_server.backends.cpu.kernels.base import inlined

Function = Callable[..., Any]


def size_for(dtype: DType) -> Function:
    """|x| for a real x, and the larger of the parts' for a complex one. NaN if either part is."""

    def larger_part(x: Any) -> Any:
        real, imag = abs(x.real), abs(x.imag)
        return imag if (imag > real) | (imag != imag) else real

    return inlined(larger_part if dtype.kind == "c" else lambda x: abs(x))


def times_for(dtype: DType) -> Function:
    """x times a real number. A complex product would turn an inf in one part into a NaN in the other."""
    return inlined((lambda x, by: complex(x.real * by, x.imag * by)) if dtype.kind == "c" else lambda x, by: x * by)


def divide_for(dtype: DType) -> Function:
    """x over a real number."""
    return inlined((lambda x, by: complex(x.real / by, x.imag / by)) if dtype.kind == "c" else lambda x, by: x / by)


@inlined
def _power_of_two(power: int) -> Any:
    return np.int64((power + 1023) << 52).view(np.float64)


def split_for(dtype: DType) -> Function:
    """A double as a mantissa, between 2 and 4 in size, and a power of two. 0, inf and NaN stay as they are."""
    size, times = size_for(dtype), times_for(dtype)

    def split(x: Any) -> tuple[Any, int]:
        subnormal = size(x) < 2.0**-1022
        x = times(x, 2.0**64 if subnormal else 1.0)
        power = min(int(np.float64(size(x)).view(np.int64)) >> 52 & 2047, 2046) - 1024
        power = max(power, -1023)
        return times(x, _power_of_two(-power)), power - (64 if subnormal else 0)

    return inlined(split)


def scale_for(dtype: DType) -> Function:
    """A double of moderate size times any power of two, rounded once."""
    times = times_for(dtype)

    def scale(x: Any, power: int) -> Any:
        power = max(-2000, min(power, 2000))
        half = power >> 1
        return times(times(x, _power_of_two(half)), _power_of_two(power - half))

    return inlined(scale)


def exp_for(dtype: DType) -> Function:
    """exp(x) for x ≤ 0, within two ulps: 2ⁿ·exp(r) with |r| ≤ ln(2)/2, by a polynomial."""
    real, info = dtype.type, np.finfo(dtype)
    integer, bits = np.dtype(f"i{dtype.itemsize}").type, info.nmant
    series = Polynomial([1 / math.factorial(power) for power in range(16)])
    if dtype.itemsize == 4:  # dropping Chebyshev terms costs less accuracy than dropping Taylor's
        series = series.convert([-0.35, 0.35], Chebyshev).cutdeg(6).convert(kind=Polynomial)
    # 2ⁿ is built 2⁶⁴ times too large and the polynomial as much too small, so subnormal results round properly.
    coefficients = np.array(series.coef[:14][::-1], dtype) * real(2.0**-64)
    # ln 2 in two parts, the first so short that n times it is exact.
    ln2 = decimal.Decimal(2).ln()
    high = math.floor(ln2 * 2**12) / 2**12
    ln2_high, ln2_low, log2_e = real(high), real(ln2 - decimal.Decimal(high)), real(1 / ln2)
    lowest = real(math.log(info.smallest_subnormal) - 2)
    # Adding this rounds to an integer, and leaves the exponent field of 2ⁿ⁺⁶⁴ in the low bits.
    shifter = real(1.5 * 2**bits + (info.maxexp - 1) + 64)

    def exp(x: Any) -> Any:
        x = lowest if x < lowest else x
        shifted = x * log2_e + shifter
        n = shifted - shifter
        r = x - n * ln2_high - n * ln2_low
        total = coefficients[0]
        for index in range(1, coefficients.size):
            total = total * r + coefficients[index]
        return total * integer(real(shifted).view(integer) << bits).view(real)

    return inlined(exp)
