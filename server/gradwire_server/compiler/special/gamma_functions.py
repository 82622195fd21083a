"""The gamma function and its relatives. Each is computed at |x|, and reflected if x is negative."""

import math

import numpy as np

from gradwire_proto.dtypes import FLOAT32, FLOAT64
from gradwire_server.compiler.scalars import Scalar, where
from gradwire_server.compiler.special import fits

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# The positive root of digamma, in parts. The first is the nearest float32, and the first two make the nearest float64.
_ROOT = 1.4616321325302124, 1.2438149843418955e-08, 9.549995429965697e-17
_STIRLING_FROM = fits.GAMMALN.high
# Γ of each whole number below this is exactly a float.
_EXACT_BELOW = {FLOAT32: 15, FLOAT64: 24}
# Beyond this, Γ(x) is infinite and Γ(−x) is zero, but the factors in which they are computed are still finite.
_OUT_OF_RANGE = {FLOAT32: 45, FLOAT64: 200}


def gamma(x: Scalar) -> Scalar:
    size, (first, second) = abs(x), _factors(abs(x))
    reflected = where(_is_pole(x), math.nan, 1 / (_reflection(size) * first) / second)
    return where(x < 0, reflected, first * second / where(size < 1, x, 1))


def rgamma(x: Scalar) -> Scalar:
    size, (first, second) = abs(x), _factors(abs(x))
    reflected = where(_is_pole(x), 0, _reflection(size) * first * second)
    return where(x < 0, reflected, where(size < 1, x, 1) / first / second)


def gammasgn(x: Scalar) -> Scalar:
    sign = x.like(1).with_sign_of(where(x < 0, _reflection(abs(x)), x))
    return where(x.isnan() | ((x < 0) & _is_pole(x)), math.nan, sign)


def gammaln(x: Scalar) -> Scalar:
    size = abs(x)
    small, log = size < 1, size.apply("log")
    # Below 1 this is log Γ(1 + size). Its roots are factors, so that it keeps its digits near them.
    roots = (size - 1) * where(small, size, size - 2)
    near = roots * fits.GAMMALN(where(small, size + 1, size))
    far = (size - 0.5) * (log - 1) + (_stirling_error(size) + (_LOG_ROOT_TWO_PI - 0.5))
    value = where(size < _STIRLING_FROM, near, far)
    reflected = -abs(_sine(_fraction(size))).apply("log") - where(small, value, value + log)
    result = where(x < 0, where(_is_pole(x), math.inf, reflected), where(small, value - log, value))
    return where(x.isfinite(), result, x)


def digamma(x: Scalar) -> Scalar:
    """Both of its terms have the sign of the distance from the root, so they never cancel."""
    z = where(x < 0, 1 - x, abs(x))
    distance = z - _ROOT[0] - _ROOT[1] - _ROOT[2]
    rational = where(z < math.inf, distance * fits.DIGAMMA(z) / where(x < 0, z, x), 0)
    value = (distance * (1 / (sum(_ROOT) + 1))).apply("log1p") + rational
    fraction = _fraction(abs(x))
    cosine = _sine(0.5 - abs(fraction)) * math.pi
    return where(x < 0, where(_is_pole(x), math.nan, value + cosine / _sine(fraction)), value)


def trigamma(x: Scalar) -> Scalar:
    size = abs(x)
    following = fits.TRIGAMMA(size) * fits.TRIGAMMA.reciprocal(size)  # ψ′(1 + size)
    inverse = 1 / where(x < 0, _sine(_fraction(size)), size)
    return inverse * inverse + where(x < 0, -following, following)


def betaln(a: Scalar, b: Scalar) -> Scalar:
    """Stirling's formula is used for each large term, so that their leading parts cancel before they are rounded."""
    small, large = a.apply("minimum", b), a.apply("maximum", b)
    # A pole above the line may be cancelled by one below, as in B(−3, 2), and then |B(a, b)| = B(1 − a − b, b).
    cancels = _is_pole(small) & small.isfinite() & (large > 0) & _is_pole(-large) & (small + large <= 0)
    small = where(cancels, 1 - small - large, small)
    small, large = small.apply("minimum", large), small.apply("maximum", large)

    total, finite = small + large, large.at_most(float(np.finfo(a.dtype).max))
    shared = _stirling_error(large) - _stirling_error(total) - (finite - 0.5) * (small / finite).apply("log1p")
    one_large = gammaln(small) + (shared - small * (total.apply("log") - 1))
    of_small = _stirling_error(small) + _LOG_ROOT_TWO_PI - small.apply("log") * 0.5
    both_large = of_small + shared - small * (large / small).apply("log1p")
    neither = gammaln(small) + (gammaln(large) - gammaln(total))
    has_large = (large >= _STIRLING_FROM) & (total >= _STIRLING_FROM) & (total >= large * 0.5)
    result = where(small >= _STIRLING_FROM, both_large, where(has_large, one_large, neither))
    return where(_is_pole(small) | _is_pole(large), math.inf, result)


def _factors(size: Scalar) -> tuple[Scalar, Scalar]:
    """Two numbers whose product, which may overflow, is Γ(size), or Γ(1 + size) below 1.

    A small size is taken down to between 1 and 2 by Γ(x + 1) = x·Γ(x), which makes factorials exact.
    """
    product, term = size.like(1), size
    for _ in range(_EXACT_BELOW[size.dtype] - 2):
        term = term - 1
        product = product * where(term > 1, term, 1)
    fraction = _fraction(size)
    fraction = where(fraction < 0, fraction + 1, fraction)
    near = product / (fraction * (1 - fraction) * fits.RGAMMA(fraction) + 1)

    is_near = size < _EXACT_BELOW[size.dtype]
    z = where(is_near, 1, size.at_most(_OUT_OF_RANGE[size.dtype]))
    root = z.apply("power", z * 0.5 - 0.25)
    far = root * (-z).apply("exp") * (_stirling_error(z).apply("exp") * math.sqrt(2 * math.pi))
    return where(is_near, near, far), where(is_near, 1, root)


def _reflection(size: Scalar) -> Scalar:
    """What the product of `_factors` is multiplied by to give 1 / Γ(−size)."""
    is_odd = ~((size + _whole_from(size)).bits() & 1).equals(0)
    sine = _sine(_fraction(size))
    return where(is_odd, sine, -sine) * where(size < 1, 1, size.at_most(_OUT_OF_RANGE[size.dtype]))


def _stirling_error(x: Scalar) -> Scalar:
    inverse = 1 / x
    return inverse * fits.STIRLING(inverse * inverse)


def _sine(fraction: Scalar) -> Scalar:
    """sin(πx) / π, for an x within a half of 0."""
    return fraction * fits.SINC(fraction * fraction)


def _fraction(size: Scalar) -> Scalar:
    """What is left after the nearest whole number is taken away. Adding a large number does the rounding."""
    large = _whole_from(size)
    return where(size >= large, 0, size - (size + large - large))


def _whole_from(x: Scalar) -> float:
    """The least float whose last place is worth 1."""
    return 2.0 ** np.finfo(x.dtype).nmant


def _is_pole(x: Scalar) -> Scalar:
    return (x <= 0) & _fraction(abs(x)).equals(0)
