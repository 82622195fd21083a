"""The ufuncs of `scipy.special`, which SciPy itself hands to a tracer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import common_dtype, lift, located_trace, sample, step
from gradwire._trace.dispatch.table import supports
from gradwire._trace.user_code.places import untraceable
from gradwire.numpy._arithmetic import inexact
from gradwire.scipy._mirror import original
from gradwire_graph.ops import OPS
from gradwire_graph.ops.logarithms import TimesLog, TimesLog1p, TimesLogRatio
from gradwire_graph.ops.special import ScipySpecial
from gradwire_proto.dtypes import COMPLEX, FLOAT64, INEXACT

# With the linear ops.
_PLAIN_ARITHMETIC = {"multiply", "divide", "matmul", "absolute", "maximum", "minimum"}


def special(name: str, *operands: Any) -> Any:
    """An op of the graph, in SciPy's dtype."""
    return step(OPS[name](), *np.broadcast_arrays(*promoted(name, *operands)))


def in_double(name: str, *operands: Any) -> Any:
    """An op of the graph that SciPy does not have, such as a density, in float64."""
    return step(OPS[name](), *[lift(each, FLOAT64) for each in operands])


def promoted(name: str, *operands: Any) -> list[Any]:
    """In the dtype that SciPy would compute in, which differs from function to function and release to release."""
    if common_dtype(*operands) in COMPLEX:
        raise untraceable(f"scipy.special.{name} is not supported for complex numbers", "pass it real ones")
    dtype = original("special", name)(*map(sample, operands)).dtype
    return [lift(each, dtype) for each in operands]


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__.removeprefix("_")

    def handler(*operands: Any) -> Any:
        return function(*promoted(name, *operands))

    supports(f"scipy.special.{name}")(handler)
    return handler


for _name, _op in OPS.items():
    if issubclass(_op, ScipySpecial) and _op.public and _name not in ("zeta", "digamma"):
        supports(f"scipy.special.{_name}")(functools.partial(special, _name))
supports("scipy.special.psi")(functools.partial(special, "digamma"))
supports("scipy.special.expit")(functools.partial(special, "expit"))
supports("i0")(lambda x: step(OPS["i0"](), inexact(x)))


@_formula
def _log_expit(x: Any) -> Any:
    return -np.logaddexp(0, -x)


@_formula
def _logit(p: Any) -> Any:
    """Near a half the quotient is near 1, and its logarithm would lose digits."""
    central = abs(p - 0.5) < 0.2
    outer = np.where(central, 0.5, p)
    return np.where(central, 2 * np.arctanh(2 * np.where(central, p, 0.5) - 1), np.log(outer) - np.log1p(-outer))


@_formula
def xlogy(x: Any, y: Any) -> Any:
    return _times_log(TimesLog(), x, y)


@_formula
def xlog1py(x: Any, y: Any) -> Any:
    return step(TimesLog1p(), x, y)


@_formula
def _entr(x: Any) -> Any:
    inside = np.where(x < 0, 1, x)
    return np.where(x < 0, -math.inf, -xlogy(inside, inside))


@_formula
def _rel_entr(x: Any, y: Any) -> Any:
    return _divergence(x, y, lambda x, y: _times_log(TimesLogRatio(), x, y))


@_formula
def _kl_div(x: Any, y: Any) -> Any:
    return _divergence(x, y, lambda x, y: _times_log(TimesLogRatio(), x, y) - (x - y))


def _times_log(op: TimesLog | TimesLogRatio, x: Any, y: Any) -> Any:
    """Where x is 0, its slope may be infinite. But a probability that has only been rounded to 0 hardly moves.

    So for the result of `softmax`, a pmf or the like, the slope is that at a rounding error's distance from 0.
    """
    if not _may_be_rounded_to_zero(x):
        return step(op, x, y)
    is_singular = (x == 0) & ((y == 0) if isinstance(op, TimesLog) else (y >= 0))
    regular = step(op, np.where(is_singular, 1, x), np.where(is_singular, 1, y))
    return np.where(is_singular, np.where(is_singular, x, 0) * math.log(np.finfo(x.dtype).eps), regular)


def _may_be_rounded_to_zero(x: Any) -> bool:
    """Whether any step that leads to it is more than plain arithmetic."""
    computed = (node for node in located_trace().history_of(x._node) if node.inputs and node.dtype in INEXACT)
    return any(not node.op.is_linear and node.op.name not in _PLAIN_ARITHMETIC for node in computed)


def _divergence(x: Any, y: Any, inside: Callable[[Any, Any], Any]) -> Any:
    """Of a negative number it is infinite."""
    outside = ((x < 0) | (y < 0) | (x == math.inf) & (y == 0)) & ~np.isnan(x) & ~np.isnan(y)
    return np.where(outside, math.inf, inside(np.where(outside, 1, x), np.where(outside, 1, y)))


@_formula
def _huber(delta: Any, r: Any) -> Any:
    inner = np.clip(r, -delta, delta)
    return np.where((delta < 0) | np.isinf(inner), math.inf, inner * (r - inner / 2))


@_formula
def _exprel(x: Any) -> Any:
    small = abs(x) < 0.1
    tiny, divisor = np.where(small, x, 0), np.where(small, 1, x)
    series = 1 + tiny / 11
    for k in range(10, 1, -1):
        series = 1 + tiny / k * series
    return np.where(small, series, np.expm1(divisor) / np.where(x == math.inf, 1, divisor))


@_formula
def _loggamma(x: Any) -> Any:
    return np.where(x < 0, math.nan, special("gammaln", x))


for _name in "log1p", "expm1", "exp2", "cbrt":
    supports(f"scipy.special.{_name}")(getattr(np, _name))
