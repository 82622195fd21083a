"""The Bessel functions of orders 0 and 1: power series near zero, and fits to their amplitudes further out.

J and Y share the series of I and K, taken at −x² in place of x².
"""

import math

from gradwire_server.compiler.scalars import Scalar, where
from gradwire_server.compiler.special import fits

# Each has the fit for order 0 and that for order 1.
_I, _I_FAR = (fits.I0, fits.I1), (fits.I0_FAR, fits.I1_FAR)
_K, _K_FAR = (fits.K0, fits.K1), (fits.K0_FAR, fits.K1_FAR)
_H_REAL, _H_IMAG = (fits.H0_REAL, fits.H1_REAL), (fits.H0_IMAG, fits.H1_IMAG)


def i(order: int, x: Scalar) -> Scalar:
    size = abs(x)
    root = (size * 0.5).apply("exp")  # eˣ itself overflows before the result does
    far = _I_FAR[order](size) / size.apply("sqrt") * root * root
    return _mirrored(order, x, where(size < _I_FAR[order].low, _first_kind(order, size, size * size), far))


def scaled_i(order: int, x: Scalar) -> Scalar:
    size = abs(x)
    near = _first_kind(order, size, size * size) * (-size).apply("exp")
    return _mirrored(order, x, where(size < _I_FAR[order].low, near, _I_FAR[order](size) / size.apply("sqrt")))


def k(order: int, x: Scalar) -> Scalar:
    return where(x < _K_FAR[order].low, _near_k(order, x), _K_FAR[order](x) / x.apply("sqrt") * (-x).apply("exp"))


def scaled_k(order: int, x: Scalar) -> Scalar:
    return where(x < _K_FAR[order].low, _near_k(order, x) * x.apply("exp"), _K_FAR[order](x) / x.apply("sqrt"))


def j(order: int, x: Scalar) -> Scalar:
    size = abs(x)
    far = (_H_REAL[order](size) * size.apply("cos") - _H_IMAG[order](size) * size.apply("sin")) / size.apply("sqrt")
    return _mirrored(order, x, where(size < _H_REAL[order].low, _first_kind(order, size, -(size * size)), far))


def y(order: int, x: Scalar) -> Scalar:
    far = (_H_REAL[order](x) * x.apply("sin") + _H_IMAG[order](x) * x.apply("cos")) / x.apply("sqrt")
    near = _second_kind(order, x, -(x * x)) * (-2 / math.pi)
    near = near - (2 / math.pi) / abs(x) if order else near
    return where(x < _H_REAL[order].low, near, far)


def _near_k(order: int, x: Scalar) -> Scalar:
    series = _second_kind(order, x, x * x)
    return 1 / abs(x) - series if order else series


def _first_kind(order: int, x: Scalar, square: Scalar) -> Scalar:
    return x * _I[order](square) if order else _I[order](square)


def _second_kind(order: int, x: Scalar, square: Scalar) -> Scalar:
    """The part of K or Y that has the logarithm."""
    series = _K[order](square) - x.apply("log") * _I[order](square)
    return where(x.equals(0), 0, x * series) if order else series


def _mirrored(order: int, x: Scalar, value: Scalar) -> Scalar:
    """From the value at |x|. Order 0 is even, and order 1 is odd."""
    return value * x.like(1).with_sign_of(x) if order else value
