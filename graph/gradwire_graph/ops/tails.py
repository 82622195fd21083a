"""The incomplete gamma and beta functions, the t distribution function, their inverses, and their logarithms.

A logarithm goes on where its tail has underflowed. There the tail is the density times a continued fraction, which so
far out needs only a few terms.
"""

import math
from collections.abc import Iterable

from gradwire_graph.checks import broadcast_shapes
from gradwire_graph.graph import Gradients, Node, apply, where
from gradwire_graph.ops.densities import (
    beta_density,
    formula,
    gamma_density,
    log,
    log_beta_density,
    log_gamma_density,
    log_t_density,
)
from gradwire_graph.ops.special import NoDerivative, on_host
from gradwire_proto.dtypes import FLOAT64

# A tail below this is over 21 standard deviations out, where so many pairs of a fraction's terms give every digit.
_FAR, _PAIRS = 1e-100, 8
_BY_GAMMA_SHAPE = NoDerivative("the incomplete gamma function by its shape, a")
_BY_BETA_SHAPES = NoDerivative("the incomplete beta function by its shapes, a and b")


@on_host
def _gammainc(out: Node, a: Node, x: Node) -> Gradients:
    return _BY_GAMMA_SHAPE(a), gamma_density(a, x)


@on_host
def _gammaincc(out: Node, a: Node, x: Node) -> Gradients:
    return _BY_GAMMA_SHAPE(a), -gamma_density(a, x)


@on_host
def _gammaincinv(out: Node, a: Node, y: Node) -> Gradients:
    return _BY_GAMMA_SHAPE(a), 1 / gamma_density(a, out)


@on_host
def _gammainccinv(out: Node, a: Node, y: Node) -> Gradients:
    return _BY_GAMMA_SHAPE(a), -1 / gamma_density(a, out)


@on_host
def _betainc(out: Node, a: Node, b: Node, x: Node) -> Gradients:
    return _BY_BETA_SHAPES(a), _BY_BETA_SHAPES(b), beta_density(a, b, x)


@on_host
def _betaincc(out: Node, a: Node, b: Node, x: Node) -> Gradients:
    return _BY_BETA_SHAPES(a), _BY_BETA_SHAPES(b), -beta_density(a, b, x)


@on_host
def _betaincinv(out: Node, a: Node, b: Node, y: Node) -> Gradients:
    return _BY_BETA_SHAPES(a), _BY_BETA_SHAPES(b), 1 / beta_density(a, b, out)


@on_host
def _stdtr(out: Node, df: Node, x: Node) -> Gradients:
    by_df = NoDerivative("the t distribution function by its degrees of freedom")(df)
    return by_df, apply("exp", log_t_density(df, x))


@formula
def log_gammainc(a: Node, x: Node) -> Node:
    near, is_far = _log_of_tail("gammainc", "gammaincc", a, x)
    is_far &= x > 0
    a, x = where(is_far, a, 2), where(is_far, x, 0.5)
    terms = []
    for m in range(_PAIRS):
        terms += [-(x / (a + (2 * m + 1))) * ((a + m) / (a + 2 * m))]
        terms += [x / (a + (2 * m + 1)) * ((m + 1) / (a + (2 * m + 2)))]
    return where(is_far, log_gamma_density(a, x) + log(x) - log(a) - log(_fraction(terms)), near)


@formula
def log_gammaincc(a: Node, x: Node) -> Node:
    near, is_far = _log_of_tail("gammaincc", "gammainc", a, x)
    is_far &= (x > 1) & (x < math.inf)
    a, x = where(is_far, a, 1), where(is_far, x, 100)
    terms = [term for m in range(1, _PAIRS + 1) for term in ((m - a) / x, m / x)]
    return where(is_far, log_gamma_density(a, x) - log(_fraction(terms)), near)


@formula
def log_betainc(a: Node, b: Node, x: Node) -> Node:
    near, is_far = _log_of_tail("betainc", "betaincc", a, b, x)
    is_far &= x > 0
    a, b, x = where(is_far, a, 1), where(is_far, b, 1), where(is_far, x, 0.5)
    return where(is_far, log_beta_density(a, b, x) + log(x) - log(a) - log(_beta_fraction(a, b, x / (1 - x))), near)


@formula
def log_betaincc(a: Node, b: Node, x: Node) -> Node:
    near, is_far = _log_of_tail("betaincc", "betainc", a, b, x)
    is_far &= x < 1
    a, b, x = where(is_far, a, 1), where(is_far, b, 1), where(is_far, x, 0.5)
    ratio = apply("log1p", -x) - log(b) - log(_beta_fraction(b, a, (1 - x) / x))
    return where(is_far, log_beta_density(a, b, x) + ratio, near)


@formula
def log_stdtr(df: Node, x: Node) -> Node:
    """The fraction takes over at a fixed distance, since the density of a heavy tail underflows before the tail."""
    is_left, is_far = x < 0, (x < -30) & (x > -math.inf)
    tail = _on_host("stdtr", df, where(is_far, 0, where(is_left, x, -x)))
    near = where(is_left, log(where(is_left, tail, 1)), apply("log1p", -tail))
    size = where(is_far, -x, 30)
    bounded = where(df > 1e30, 1e30, df)  # beyond that, the fraction no longer changes
    fraction = _beta_fraction(bounded * 0.5, df.graph.constant(0.5, FLOAT64), bounded / size / size)
    return where(is_far, log_t_density(df, size) + log(size / df + 1 / size) - log(fraction), near)


def _log_of_tail(name: str, complement: str, *inputs: Node) -> tuple[Node, Node]:
    """The logarithm of a tail, unless that is far out, and whether it is. Near 1 its digits are in its complement."""
    tail = _on_host(name, *inputs)
    is_far, is_most = tail < _FAR, tail > 0.9
    # Elsewhere the complement gets arguments at which SciPy has no work to do.
    *shapes, x = inputs
    rest = _on_host(complement, *[where(is_most, shape, 1) for shape in shapes], where(is_most, x, 0))
    near = where(is_most, apply("log1p", -where(is_most, rest, 0)), log(where(is_far, 1, tail)))
    return where(is_far, -math.inf, near), is_far


def _on_host(name: str, *inputs: Node) -> Node:
    shape = broadcast_shapes(*[x.shape for x in inputs])
    return apply(name, *[x.broadcast_to(shape) for x in inputs])


def _beta_fraction(a: Node, b: Node, odds: Node) -> Node:
    """The density times x / a, over the incomplete beta function, where the odds are x / (1 − x)."""
    terms = []
    for m in range(_PAIRS):
        share = odds / (a + (2 * m + 1))
        terms += [share * (m + 1 - b) * ((a + m) / (a + 2 * m)), share * ((a + b + m) / (a + (2 * m + 2))) * (m + 1)]
    return _fraction(terms)


def _fraction(terms: Iterable[Node]) -> Node:
    """1 + t₁ / (1 + t₂ / (1 + …))"""
    *others, last = terms
    total = last + 1
    for term in reversed(others):
        total = term / total + 1
    return total
