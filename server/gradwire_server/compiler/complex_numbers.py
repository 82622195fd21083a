"""Complex arithmetic, on pairs of real scalars."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradwire_server.compiler.scalars import Scalar, where


@dataclass(frozen=True)
class Pair:
    """It has the methods of `Scalar` that make sense for a complex number."""

    real: Scalar
    imag: Scalar

    def like(self, other: Pair | Scalar | float) -> Pair:
        return other if isinstance(other, Pair) else Pair(self.real.like(other), self.real.like(0))

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Pair) -> Pair:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Pair(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Pair | Scalar) -> Pair:
        """Smith's method, which never squares a part of the divisor."""
        if isinstance(other, Scalar):
            return Pair(self.real / other, self.imag / other)
        # If the imaginary part is the larger, multiply above and below by −i.
        upright, scale = abs(other.real) >= abs(other.imag), _into_range(self, other)
        top, bottom = (z.chosen(upright, Pair(z.imag, -z.real)).times(scale) for z in (self, other))
        ratio = where(bottom.real.equals(0), 0, bottom.imag / bottom.real)
        size = where(bottom.real.equals(0), abs(bottom.imag), bottom.real + bottom.imag * ratio)
        return Pair(top.real + top.imag * ratio, top.imag - top.real * ratio) / size

    def times(self, factor: Scalar) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def __neg__(self) -> Pair:
        return Pair(-self.real, -self.imag)

    def __abs__(self) -> Scalar:
        return self.real.apply("hypot", self.imag)

    def conj(self) -> Pair:
        return Pair(self.real, -self.imag)

    def equals(self, other: Pair | float) -> Scalar:
        other = self.like(other)
        return self.real.equals(other.real) & self.imag.equals(other.imag)

    def isnan(self) -> Scalar:
        return self.real.isnan() | self.imag.isnan()

    def isfinite(self) -> Scalar:
        return self.real.isfinite() & self.imag.isfinite()

    def chosen(self, condition: Scalar, other: Pair | float) -> Pair:
        other = self.like(other)
        return Pair(where(condition, self.real, other.real), where(condition, self.imag, other.imag))

    def apply(self, name: str, *others: Pair) -> Pair:
        return _FUNCTIONS[name](self, *others)


def _into_range(a: Pair, b: Pair) -> Scalar:
    """A power of two that moves both away from overflow, or from the subnormal numbers. Usually it is 1."""
    first, second = (abs(z.real).apply("maximum", abs(z.imag)) for z in (a, b))
    least, most, info = first.apply("minimum", second), first.apply("maximum", second), np.finfo(first.dtype)
    up = where((least < float(info.tiny)) & (most < 2.0**64), 2.0 ** (info.nmant + 1), least.like(1))
    return where(most > float(info.max) / 2, 0.5, up)


def _sqrt(z: Pair) -> Pair:
    # Scaled by an even power of two, since |z| may overflow, or lose its digits among the subnormals.
    larger, one = abs(z.real).apply("maximum", abs(z.imag)), z.real.like(1)
    scale = where(larger > 1, 0.5, where(larger < 4 * float(np.finfo(larger.dtype).tiny), 2.0**32, one))
    a, b = z.real * scale * scale, z.imag * scale * scale
    large = ((abs(a) + a.apply("hypot", b)) * 0.5).apply("sqrt") / scale
    small = where(large.equals(0), 0, abs(z.imag) / (large + large))
    root = Pair(where(a < 0, small, large), where(a < 0, large, small).with_sign_of(z.imag))
    return Pair(abs(z.imag), z.imag).chosen(abs(z.imag).equals(math.inf), root)


def _exp(z: Pair) -> Pair:
    lowered, factor = _lowered(z.real)
    size = lowered.apply("exp")
    return Pair(size * z.imag.apply("cos"), _times(size, z.imag.apply("sin"))).times(factor)


def _expm1(z: Pair) -> Pair:
    half_sine = (z.imag * 0.5).apply("sin")
    near_zero = z.real.apply("expm1") * z.imag.apply("cos") - half_sine * half_sine * 2
    return Pair(where(z.real < 1, near_zero, _exp(z).real - 1), _exp(z).imag)


def _log(z: Pair) -> Pair:
    scale = _into_range(z, z)
    return Pair(abs(z.times(scale)).apply("log") - scale.apply("log"), z.imag.apply("arctan2", z.real))


def _log1p(z: Pair) -> Pair:
    log = _log(Pair(z.real + 1, z.imag))
    near_zero = (z.real * (z.real + 2) + z.imag * z.imag).apply("log1p") * 0.5
    return Pair(where(abs(z) < 0.5, near_zero, log.real), log.imag)


def _tanh(z: Pair) -> Pair:
    tanh, sine, cosine = z.real.apply("tanh"), z.imag.apply("sin"), z.imag.apply("cos")
    decay = (abs(z.real) * -2).apply("exp")
    sech_squared = decay * 4 / ((decay + 1) * (decay + 1))
    return Pair(tanh, sine * cosine * sech_squared) / (cosine * cosine + (tanh * sine) * (tanh * sine))


def _sin(z: Pair) -> Pair:
    cosh, sinh, factor = _hyperbolic(z.imag)
    return Pair(_times(cosh, z.real.apply("sin")), sinh * z.real.apply("cos")).times(factor)


def _cos(z: Pair) -> Pair:
    cosh, sinh, factor = _hyperbolic(z.imag)
    return Pair(cosh * z.real.apply("cos"), -_times(sinh, z.real.apply("sin"))).times(factor)


def _power(z: Pair, w: Pair) -> Pair:
    of_zero, exponent = where(w.real > 0, 0, w.real.like(math.nan)), w * _log(z)
    # A result that underflows is 0 even if its angle has overflowed.
    vanishes = (exponent.real < 2 * math.log(np.finfo(z.real.dtype).tiny)) & ~exponent.imag.isnan()
    usual = z.like(0).chosen(vanishes, _exp(exponent))
    return z.like(1).chosen(w.equals(0), Pair(of_zero, of_zero).chosen(z.equals(0), usual))


def _hyperbolic(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """cosh x and sinh x, and a factor that is still to be applied to both."""
    lowered, factor = _lowered(abs(x))
    up, down = lowered.apply("expm1"), (-lowered).apply("expm1")
    return (up + down) * 0.5 + 1, ((up - down) * 0.5).with_sign_of(x), factor


def _lowered(x: Scalar) -> tuple[Scalar, Scalar]:
    """An exponent and a factor whose product gives eˣ, which may overflow though its product with a sine does not."""
    is_large = x > math.floor(math.log(np.finfo(x.dtype).max))
    return where(is_large, x - 2, x), where(is_large, math.exp(2), x.like(1))


def _times(size: Scalar, sine: Scalar) -> Scalar:
    """A sine that is exactly zero stays so, even if the size has overflowed."""
    return where(sine.equals(0), sine, size * sine)


_FUNCTIONS: dict[str, Callable[..., Pair]] = {
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sin": _sin,
    "cos": _cos,
    "power": _power,
}
