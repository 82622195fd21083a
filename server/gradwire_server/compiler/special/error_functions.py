"""The error functions, the normal distribution function, and their inverses."""

import math

import numpy as np

from gradwire_server.compiler.scalars import Scalar, where
from gradwire_server.compiler.special import fits

# Beyond the first, erf is 1 in any dtype. Beyond the second, exp(−x²/2) is 0.
_SATURATED, _VANISHED = 6, 40


def erf(x: Scalar) -> Scalar:
    size = abs(x).at_most(_SATURATED)
    square = size * size
    far = 1 - (-square).apply("exp") * _scaled_tail(size)
    return where(square < fits.ERF.high, size * fits.ERF(square), far).with_sign_of(x)


def erfc(x: Scalar) -> Scalar:
    tail = _exp_of_square(x, -1) * _scaled_tail(abs(x))
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Scalar) -> Scalar:
    tail = _scaled_tail(abs(x))
    return where(x < 0, _exp_of_square(x, 1) * 2 - tail, tail)


def ndtr(x: Scalar) -> Scalar:
    tail = _exp_of_square(x, -0.5) * _scaled_normal_tail(x)
    return where(x < 0, tail, 1 - tail)


def log_ndtr(x: Scalar) -> Scalar:
    scaled = _scaled_normal_tail(x)
    return where(x < 0, scaled.apply("log") - x * 0.5 * x, (-_exp_of_square(x, -0.5) * scaled).apply("log1p"))


def erfinv(x: Scalar) -> Scalar:
    return _inverse(x, 1 - abs(x))


def erfcinv(y: Scalar) -> Scalar:
    return _inverse(1 - y, where(y < 1, y, 2 - y))


def ndtri(p: Scalar) -> Scalar:
    return _inverse(p * 2 - 1, where(p < 0.5, p, 1 - p) * 2) * math.sqrt(2)


def _scaled_tail(size: Scalar) -> Scalar:
    """erfcx, of a number that is not negative. It is exactly 1 at 0."""
    return where(size.equals(0), 1, fits.ERFCX(size) * fits.ERFCX.reciprocal(size))


def _scaled_normal_tail(x: Scalar) -> Scalar:
    return _scaled_tail(abs(x) * math.sqrt(0.5)) * 0.5


def _exp_of_square(x: Scalar, factor: float) -> Scalar:
    """exp(factor·x²), for a factor that is a power of two. The exponential would magnify the rounding error of x².

    That error is found by cutting x in two, since the square of its leading half is exact.
    """
    size, dropped = abs(x).at_most(_VANISHED), np.finfo(x.dtype).nmant // 2 + 1
    square, leading = size * size, (size.bits() >> dropped << dropped).view(x.dtype)
    error = leading * leading - square + (size - leading) * (size + leading)
    return (square * factor).apply("exp") * (error * factor + 1)


def _inverse(x: Scalar, rest: Scalar) -> Scalar:
    """erfinv(x), given 1 − |x| as well, which has the digits that matter in the tails.

    In the middle, the variable is −log(1 − x²), as in Giles, "Approximating the erfinv function".
    """
    product = rest * (2 - rest)
    is_central = product > math.exp(-fits.ERFINV.high)
    w = -where(is_central, product, rest).apply("log")
    root = w.apply("sqrt")
    tail = root * fits.ERFINV_TAIL((1 / root).apply("sqrt"))
    return where(is_central, x * fits.ERFINV(w), tail.with_sign_of(x))
