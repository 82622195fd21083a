"""The gamma, beta and t densities, which most other distributions are written over.

The textbook's formulas subtract logarithms of gamma functions, which for a shape of 10¹⁴ leaves no digit. These keep
their digits at any shape, and their derivatives at the ends of the support. Each chooses among formulas, and gives
those that it does not choose harmless arguments, so that their derivatives are zero and not NaN.
"""

import inspect
import math
from collections.abc import Callable
from typing import ClassVar

from gradwire_graph.checks import broadcast_shapes, check_dtype, check_one_dtype
from gradwire_graph.graph import Gradients, Node, apply, where
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.logarithms import TimesLog, TimesLog1p, log_slope
from gradwire_graph.ops.special import Special, digamma_rise, series
from gradwire_proto.dtypes import FLOAT64, REAL
from gradwire_proto.spec import Spec

_LOG_TWO_PI = math.log(2 * math.pi)
# From this shape on, three terms of Stirling's series are enough. Below it, the textbook's formulas lose little.
_LARGE = 100
# Up to this shape, the power of x in a density is kept as a power. Through its logarithm, the first few derivatives
# would be differences of huge terms near zero.
_SMALL = 4


class Formula(Special):
    """A composite op of real arrays that broadcast. Its value is computed in double precision."""

    in_double: ClassVar[Callable[..., Node]]
    batch = Elementwise.batch

    def infer(self, *inputs: Spec) -> Spec:
        check_dtype("an argument", inputs[0], REAL)
        return Spec(broadcast_shapes(*[each.shape for each in inputs]), check_one_dtype(*inputs))

    def body(self, *inputs: Node) -> Node:
        return self.in_double(*[x.astype(FLOAT64) for x in inputs]).astype(inputs[0].dtype)


def formula(function: Callable[..., Node]) -> Formula:
    """Makes an op of a function. Its derivatives are the function's."""
    name, arity = function.__name__, len(inspect.signature(function).parameters)
    members = {"name": name, "arity": arity, "in_double": staticmethod(function)}
    op: Formula = type(name.title(), (Formula,), members)()
    return op


def log(x: Node) -> Node:
    return apply("log", x)


class LogGammaDensity(Formula):
    """(a, x): the logarithm of xᵃ⁻¹ e⁻ˣ / Γ(a)."""

    name, arity = "log_gamma_density", 2

    def in_double(self, a: Node, x: Node) -> Node:
        plain = TimesLog()(a - 1, x) - x - apply("gammaln", a)
        is_near, fall = _fall_from_peak(a, x - a)
        near_peak = (log(a) - _LOG_TWO_PI) * 0.5 - log(x) - fall
        return where(is_near, near_peak, where(x.equals(math.inf), -math.inf, plain))

    def vjp(self, g: Node, out: Node, a: Node, x: Node) -> Gradients:
        return g * (log(x) - apply("digamma", a)), g * (log_slope(a - 1, x) - 1)


class LogBetaDensity(Formula):
    """(a, b, x): the logarithm of xᵃ⁻¹ (1 − x)ᵇ⁻¹ / B(a, b)."""

    name, arity = "log_beta_density", 3

    def in_double(self, a: Node, b: Node, x: Node) -> Node:
        plain = TimesLog()(a - 1, x) + TimesLog1p()(b - 1, -x) - apply("betaln", a, b)
        excess = b * x - a * (1 - x)
        (a_is_near, a_fall), (b_is_near, b_fall) = _fall_from_peak(a, excess), _fall_from_peak(b, -excess)
        peak = (log(a / (a + b) * b) - _LOG_TWO_PI) * 0.5 + _stirling_error(a + b)
        return where(a_is_near & b_is_near, peak - log(x) - apply("log1p", -x) - a_fall - b_fall, plain)

    def vjp(self, g: Node, out: Node, a: Node, b: Node, x: Node) -> Gradients:
        by_a, by_b = log(x) + digamma_rise(a, b), apply("log1p", -x) + digamma_rise(b, a)
        return g * by_a, g * by_b, g * (log_slope(a - 1, x) - log_slope(b - 1, 1 - x))


log_gamma_density, log_beta_density = LogGammaDensity(), LogBetaDensity()


def _fall_from_peak(a: Node, excess: Node) -> tuple[Node, Node]:
    """Where the second result holds, and how far log(xᵃ e⁻ˣ / Γ(a)) is below log √(a / 2π), at x = a + excess."""
    v = excess / (a + a + excess)
    odd_powers = v * v * v * series(v * v, *[2 / power for power in range(3, 31, 2)])  # 2 artanh v − 2v
    return (a >= _LARGE) & (abs(v) < 0.3), excess * v - a * odd_powers + _stirling_error(a)


def _stirling_error(a: Node) -> Node:
    inverse = 1 / a
    return inverse * series(inverse * inverse, 1 / 12, -1 / 360, 1 / 1260)


@formula
def gamma_density(a: Node, x: Node) -> Node:
    by_power = (a <= _SMALL) & (x < 1) | x.equals(0)
    rest = where(by_power, -x - apply("gammaln", a), log_gamma_density(a, where(by_power, 1, x)))
    return apply("power", where(by_power, x, 1), a - 1) * apply("exp", rest)


@formula
def beta_density(a: Node, b: Node, x: Node) -> Node:
    is_right = x > 0.5
    gap, own, other = where(is_right, 1 - x, x), where(is_right, b, a), where(is_right, a, b)  # of the nearer end
    by_power = (own <= _SMALL) & (other < 1e30) | gap.equals(0)
    cofactor = (other - 1) * apply("log1p", -gap) - apply("betaln", a, b)
    cofactor = where(cofactor > 400, 400, cofactor)  # it then multiplies zero, and must not overflow
    rest = where(by_power, cofactor, log_beta_density(a, b, where(by_power, 0.5, x)))
    return apply("power", where(by_power, gap, 1), own - 1) * apply("exp", rest)


@formula
def log_t_density(df: Node, x: Node) -> Node:
    """For a large df it is a series in 1 / df, which holds at infinity too."""
    is_large = df > 1000
    inverse, modest = 1 / where(is_large, df, 1), where(is_large, 1, df)
    by_series = inverse * series(inverse * inverse, -1 / 4, 1 / 24, -1 / 20) - _LOG_TWO_PI / 2
    peak = where(is_large, by_series, -apply("betaln", modest * 0.5, 0.5) - log(modest) * 0.5)

    unit = 1 / apply("sqrt", df)
    is_near = (abs(x * unit) < 0.03) | df.equals(math.inf)
    near = where(is_near, x, 0)
    ratio = apply("square", near * unit)
    near_fall = (near * near + ratio) * series(-ratio, *[1 / k for k in range(1, 7)])  # log(1 + ratio) / ratio

    far = where(is_near, 1, x * unit)
    is_huge = abs(far) > 1e100  # its square may overflow
    logarithm = apply("log1p", where(is_huge, abs(far), apply("square", where(is_huge, 1, far))))
    far_fall = (where(is_near, 1, df) + 1) * where(is_huge, logarithm + logarithm, logarithm)
    return peak - where(is_near, near_fall, far_fall) * 0.5
