"""Functions built on the logarithm, whose plain formulas would lose digits or leave the range of floats."""

import math
from typing import Any, ClassVar

import numpy as np

from gradwire_graph.graph import Gradients, Node, apply, where
from gradwire_graph.ops.elementwise import Elementwise, Exponent, Ldexp, is_normal, partwise
from gradwire_proto.dtypes import INEXACT, REAL, Array, compute_dtype


class Log2(Elementwise):
    """Exact at the powers of its base, which a quotient of two logarithms is not."""

    name, takes = "log2", INEXACT
    base: ClassVar[int] = 2
    # The logarithm of 2, as a number short enough that its product with any exponent is exact, and the rest of it.
    of_two: ClassVar[tuple[float, float]] = 1, 0

    def body(self, x: Node) -> Node:
        per_unit, (high, low) = 1 / math.log(self.base), self.of_two
        if x.is_complex:
            return partwise(lambda part: part * per_unit, apply("log", x))
        power = Exponent()(x)
        power = where(Ldexp()(x, -power) < math.sqrt(0.5), power - 1, power)
        rest, twos = apply("log", Ldexp()(x, -power)) * per_unit, power.astype(x.dtype)
        return twos * high + (twos * low + rest)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g * (1 / math.log(self.base) / x).conj()]


class Log10(Log2):
    name = "log10"
    base: ClassVar[int] = 10
    of_two: ClassVar[tuple[float, float]] = 1233 / 4096, 4.605038981195214e-06


class TimesLog(Elementwise):
    """x·log y, which is 0 where x is 0, unless y is NaN. Its slope by x is log y even there."""

    name, arity, takes = "times_log", 2, REAL
    logarithm: ClassVar[str] = "log"

    def evaluate(self, x: Array, y: Array) -> Any:
        return np.where((x == 0) & ~np.isnan(y), 0, x * getattr(np, self.logarithm)(y))

    def body(self, x: Node, y: Node) -> Node:
        return where(x.equals(0) & ~apply("isnan", y), 0, x * apply(self.logarithm, y))

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return g * apply("log", y), g * log_slope(x, y)


class TimesLog1p(TimesLog):
    """Likewise, x·log(1 + y)."""

    name = "times_log1p"
    logarithm: ClassVar[str] = "log1p"

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return g * apply("log1p", y), g * log_slope(x, y + 1)


class TimesLogRatio(Elementwise):
    """Likewise, x·log(x / y)."""

    name, arity, takes = "times_log_ratio", 2, REAL

    def evaluate(self, x: Array, y: Array) -> Any:
        x, y = (each.astype(compute_dtype(x.dtype)) for each in (x, y))
        ratio, info = x / y, np.finfo(x.dtype)
        far = np.where((abs(ratio) >= info.tiny) & (abs(ratio) <= info.max), np.log(ratio), np.log(x) - np.log(y))
        return np.where((x == 0) & ~np.isnan(y), 0, x * np.where(abs(ratio - 1) < 0.5, np.log1p((x - y) / y), far))

    def body(self, x: Node, y: Node) -> Node:
        return where(x.equals(0) & ~apply("isnan", y), 0, x * _log_ratio(x, y))

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return g * (_log_ratio(x, y) + 1), -g * log_slope(x, y)


def log_slope(x: Node, y: Node) -> Node:
    """x / y, in which 0 / 0 is 0. It is the slope of x·log y by y."""
    return x / where(x.equals(0) & y.equals(0), 1, y)


def _log_ratio(x: Node, y: Node) -> Node:
    """Near 1 the ratio would lose the logarithm's digits, and far from 1 it may be out of range."""
    far = where(is_normal(x / y), apply("log", x / y), apply("log", x) - apply("log", y))
    return where(abs(x / y - 1) < 0.5, apply("log1p", (x - y) / y), far)
