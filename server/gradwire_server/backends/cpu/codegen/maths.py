"""exp, log and their relatives, without branches, so that they work on vectors.

Each is within about two units in the last place everywhere, subnormal numbers included. The exceptions are sin, cos and
power, which are so only for usual arguments, and also say which lanes those are.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from gradwire_proto.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from gradwire_server.backends.cpu.codegen.ir import UINT8, Number, Value, where

# log 2, as a number short enough that its product with any exponent is exact, and the rest of it.
_LOG_2 = {FLOAT32: (0.693145751953125, 1.4286068203094173e-06), FLOAT64: (0.6931471803691238, 1.9082149292705877e-10)}
# π/2 in parts, of which all but the last have exact products with any number of quarter turns up to the limit.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_MAX_ANGLE = 2.0**20
# An exponent multiplies the error of the logarithm.
_MAX_EXPONENT = 16
_MAX_HORNER_TERMS = 8


class _Format(NamedTuple):
    integer: DType  # of the same size
    fraction_bits: int
    bias: int
    exp_terms: tuple[float, ...]  # of (eʳ - 1 - r) / r², in r
    log_terms: tuple[float, ...]  # of (2 artanh(s) - 2s) / s³, in s²
    sin_terms: tuple[float, ...]  # of (sin r - r) / r³, in r²
    cos_terms: tuple[float, ...]  # of (cos r - 1) / r², in r²


def _shortened(series: list[float], low: float, high: float, terms: int) -> tuple[float, ...]:
    """The polynomial that meets a power series at Chebyshev's points, which is nearly the best one of its length."""
    points = Chebyshev.basis(terms, [low, high]).convert(kind=Polynomial)
    rest = Polynomial([0] * terms + series[terms:]) % points
    return tuple(map(float, (Polynomial(series[:terms]) + rest).coef))


@functools.cache
def _format(dtype: DType) -> _Format:
    integer, exp_terms, log_terms, sin_terms = (INT32, 5, 3, 4) if dtype == FLOAT32 else (INT64, 11, 7, 7)
    exp_series = [1 / math.factorial(k + 2) for k in range(20)]
    log_series = [2 / (2 * k + 3) for k in range(20)]
    sin_series, cos_series = ([-((-1) ** k) / math.factorial(2 * k + first) for k in range(14)] for first in (3, 2))
    return _Format(
        integer,
        np.finfo(dtype).nmant,
        np.finfo(dtype).maxexp - 1,
        _shortened(exp_series, -math.log(2) / 2, math.log(2) / 2, exp_terms),
        _shortened(log_series, 0, (3 - math.sqrt(8)) ** 2, log_terms),
        _shortened(sin_series, 0, (math.pi / 4) ** 2, sin_terms),
        _shortened(cos_series, 0, (math.pi / 4) ** 2, sin_terms),
    )


def exp(x: Value) -> Value:
    form = _format(x.dtype)
    # Lanes that give zero are kept out of the arithmetic, since Intel's processors are slow to underflow.
    vanishes = x < -(form.bias + form.fraction_bits + 1) * math.log(2)
    n, whole, r = _split_exponent(where(vanishes, 0, _at_most(x, (form.bias + 2) * math.log(2))))
    return where(vanishes, 0, _scaled(polynomial(r, (1, 1, *form.exp_terms)), n, whole))


def expm1(x: Value) -> Value:
    form = _format(x.dtype)
    least, most = -(form.fraction_bits + 3) * math.log(2), (form.bias + 1.25) * math.log(2)
    _, whole, r = _split_exponent(_at_most(where(x < least, least, x), most))
    # Half the result comes first, because 2ⁿ can overflow where the result does not.
    scale = _power_of_two(whole - 1, x.dtype)
    half = _fma(scale, _small_expm1(r), scale - 0.5)
    return where(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, half + half)


def tanh(x: Value) -> Value:
    size = _at_most(abs(x), (_format(x.dtype).fraction_bits + 4) * math.log(2) / 2)
    _, whole, r = _split_exponent(size + size)
    scale = _power_of_two(whole, x.dtype)
    growth = _fma(scale, _small_expm1(r), scale - 1)
    return (growth / (growth + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    form = _format(x.dtype)
    subnormal = x < 2.0 ** (1 - form.bias)
    whole, mantissa = _split_mantissa(where(subnormal, x * 2.0**form.fraction_bits, x))
    n = _as_float(whole, x.dtype)
    result = _logarithm(where(subnormal, n - form.fraction_bits, n), mantissa - 1)
    return where((x > 0) & (x < math.inf), result, _special_logarithm(x, x))


def log1p(x: Value) -> Value:
    rounded = x + 1
    whole, mantissa = _split_mantissa(rounded)
    # (1 + x) / 2ⁿ - 1 is taken again from x, which has the digits that the sum lost. For a huge x, 2⁻ⁿ may not exist.
    scale = _power_of_two(-whole, x.dtype)
    fraction = where(x > 2.0**60, mantissa - 1, _fma(x, scale, scale - 1))
    result = _logarithm(_as_float(whole, x.dtype), fraction)
    return where((rounded > 0) & (x < math.inf) & x.compare("!=", 0), result, _special_logarithm(rounded, x))


def sin(x: Value) -> tuple[Value, Value]:
    return where(x.compare("==", 0), x, _sine(x, 0)), abs(x) < _MAX_ANGLE


def cos(x: Value) -> tuple[Value, Value]:
    return _sine(x, 1), abs(x) < _MAX_ANGLE


def power(x: Value, y: Value) -> tuple[Value, Value]:
    """exp(y·log x). The product can be in the hundreds, so it is taken as a number and its rounding error.

    Only a fused multiply-add gives that error.
    """
    form = _format(x.dtype)
    logarithm, rest = _long_logarithm(x)
    product = y * logarithm
    error = _fma(y, rest, y.intrinsic("fma", logarithm, -product))
    result = exp(product)
    in_range = (x > 2.0 ** (1 - form.bias)) & (x < math.inf) & (abs(product) < (form.bias - 2) * math.log(2))
    # A power such as 10³ must be exact, and only the C library's is. Such a y is short, and so is x or its root.
    is_long = _is_long(y) | (_is_long(x) & _is_long(x.intrinsic("sqrt")))
    is_inexact = (is_long | x.compare("==", 1)) & y.compare("!=", 1)
    return _fma(result, error, result), in_range & (abs(y) <= _MAX_EXPONENT) & is_inexact


def polynomial(x: Value, terms: tuple[float, ...]) -> Value:
    *first, total = map(x.like, terms)
    if len(terms) > _MAX_HORNER_TERMS:  # the first two terms decide the rounding, so they are still added last
        first, total = first[:2], _in_pairs(x, [*first[2:], total])
    for term in reversed(first):
        total = _fma(total, x, term)
    return total


def _sine(x: Value, quarter_turns: int) -> Value:
    """Of an angle so many quarter turns more than x."""
    form, narrow = _format(x.dtype), x.dtype == FLOAT32
    r = x.convert("fpext", FLOAT64) if narrow else x
    shifted = _fma(r, 2 / math.pi, 1.5 * 2.0**52)
    turns, quadrant = shifted - 1.5 * 2.0**52, shifted.view(INT64) + quarter_turns
    first, second, third, fourth = _QUARTER_TURN
    exact = _fma(turns, -first, r)
    rounded = _fma(turns, -second, exact)
    error = _fma(turns, -second, exact - rounded)
    r = _fma(turns, -fourth, rounded + _fma(turns, -third, error))
    if narrow:
        r, quadrant = r.convert("fptrunc", FLOAT32), quadrant.convert("trunc", INT32)
    square = r * r
    sine = _fma(r * square, polynomial(square, form.sin_terms), r)
    result = where((quadrant & 1) > 0, polynomial(square, (1, *form.cos_terms)), sine)
    return where((quadrant & 2) > 0, -result, result)


def _long_logarithm(x: Value) -> tuple[Value, Value]:
    """As `_logarithm`, for a normal positive x, with a second number for the digits that the first has no room for."""
    (high, low), (whole, mantissa) = _LOG_2[x.dtype], _split_mantissa(x)
    n, f = _as_float(whole, x.dtype), mantissa - 1
    s = f / (f + 2)
    square, twice = s * s, s + s
    # What is left of f - s·(f + 2), divided by f + 2, is the error of s.
    twice_error = (-s).intrinsic("fma", f, f - twice) * (x.like(1) - s)
    small = _fma(s * square, polynomial(square, _format(x.dtype).log_terms), _fma(n, low, twice_error))
    total = n * high + twice
    rest = n * high - total + twice + small
    return total + rest, rest - (total + rest - total)


def _is_long(x: Value) -> Value:
    """Whether it uses the second half of its digits."""
    form = _format(x.dtype)
    return (x.view(form.integer) & ((1 << form.fraction_bits // 2) - 1)) > 0


def _fma(a: Value, b: Number, c: Number) -> Value:
    return a.intrinsic("fmuladd", b, c)


def _at_most(x: Value, most: float) -> Value:
    """NaN stays NaN."""
    return where(x > most, most, x)


def _in_pairs(x: Value, terms: list[Value]) -> Value:
    """Estrin's scheme for a polynomial. Its steps can overlap, where each of Horner's waits for the one before."""
    pairs = [_fma(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
    if len(terms) % 2:
        pairs.append(terms[-1])
    return _in_pairs(x * x, pairs) if len(pairs) > 1 else pairs[0]


def _split_exponent(x: Value) -> tuple[Value, Value, Value]:
    """x = n·log 2 + r, with r as small as can be. Gives n as a float, n as an integer, and r."""
    form, (high, low) = _format(x.dtype), _LOG_2[x.dtype]
    # Adding this rounds to a whole number, which is then the sum's lowest bits.
    shifter = x.like(1.5 * 2.0**form.fraction_bits)
    shifted = _fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    return n, shifted.view(form.integer) - shifter.view(form.integer), _fma(n, -low, _fma(n, -high, x))


def _small_expm1(r: Value) -> Value:
    return _fma(r * r, polynomial(r, _format(r.dtype).exp_terms), r)


def _power_of_two(whole: Value, dtype: DType) -> Value:
    form = _format(dtype)
    return ((whole + form.bias) << form.fraction_bits).view(dtype)


def _scaled(x: Value, n: Value, whole: Value) -> Value:
    """x·2ⁿ, rounded once, even if 2ⁿ itself is out of range."""
    function = x.function
    if function.module.processor.has_avx512 and x.lanes * x.dtype.itemsize > 64:
        low, high = map(_scaled, x.halves(), n.halves(), whole.halves())
        return low.shuffle(range(x.lanes), high)
    if function.module.processor.has_avx512 and x.lanes * x.dtype.itemsize == 64:
        name, mask = ("ps", np.dtype(np.uint16)) if x.dtype == FLOAT32 else ("pd", UINT8)
        every_lane, usual_rounding = function.constant(-1, mask), function.constant(4, INT32)
        name = f"llvm.x86.avx512.mask.scalef.{name}.512"
        return function.call(name, x.dtype, x.lanes, x, n, x, every_lane, usual_rounding)
    # 2ⁿ is taken as two factors, which reach 64 beyond the normal exponents. Subtracting bits divides powers of two.
    form = _format(x.dtype)
    second = where(n.view(form.integer) < 0, x.like(2.0**-64), 2.0**64)
    first = (whole << form.fraction_bits) + (2 * form.bias << form.fraction_bits) - second.view(form.integer)
    return x * first.view(x.dtype) * second


def _split_mantissa(x: Value) -> tuple[Value, Value]:
    """A normal positive x = 2ⁿ·m, with m between √½ and √2. Gives n as an integer, and m."""
    form = _format(x.dtype)
    bits = x.view(form.integer)
    whole = (bits - x.like(math.sqrt(0.5)).view(form.integer)) >> form.fraction_bits
    return whole, (bits - (whole << form.fraction_bits)).view(x.dtype)


def _as_float(whole: Value, dtype: DType) -> Value:
    """Only AVX-512 converts vectors of 64-bit integers, so this undoes the trick in `_split_exponent` instead."""
    if dtype == FLOAT32 or whole.function.module.processor.has_avx512:
        return whole.convert("sitofp", dtype)
    shifter = whole.function.constant(1.5 * 2.0**52, dtype)
    return (whole + shifter.view(INT64)).view(dtype) - shifter


def _logarithm(n: Value, f: Value) -> Value:
    """n·log 2 + log(1 + f). The latter is 2 artanh(s) for s = f / (2 + f), and 2s is f - s·f."""
    high, low = _LOG_2[f.dtype]
    s = f / (f + 2)
    square = s * s
    correction = _fma(square, polynomial(square, _format(f.dtype).log_terms), -f)
    return _fma(n, high, _fma(s, correction, n * low) + f)


def _special_logarithm(x: Value, otherwise: Value) -> Value:
    return where(x < 0, math.nan, where(x.compare("==", 0), -math.inf, otherwise))
