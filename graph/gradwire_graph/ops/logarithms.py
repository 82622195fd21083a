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
    """x·log y"""

    name, arity, takes = "times_log", 2, REAL

    def evaluate(self, x: Array, y: Array) -> Any:
        return x * np.log(y)

    def body(self, x: Node, y: Node) -> Node:
        return x * apply("log", y)

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return g * apply("log", y), g * (x / y)


class TimesLogRatio(Elementwise):
    """x·log(x / y)"""

    name, arity, takes = "times_log_ratio", 2, REAL

    def evaluate(self, x: Array, y: Array) -> Any:
        x, y = (each.astype(compute_dtype(x.dtype)) for each in (x, y))
        ratio, info = x / y, np.finfo(x.dtype)
        return x * np.where((abs(ratio) >= info.tiny) & (abs(ratio) <= info.max), np.log(ratio), np.log(x) - np.log(y))

    def body(self, x: Node, y: Node) -> Node:
        return x * _log_ratio(x, y)

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return g * (_log_ratio(x, y) + 1), -g * (x / y)


def _log_ratio(x: Node, y: Node) -> Node:
    return where(is_normal(x / y), apply("log", x / y), apply("log", x) - apply("log", y))
