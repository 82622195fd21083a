"""SciPy's special functions of real numbers, under its names. Each op is defined by its partial derivatives."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from gradwire_graph.checks import check_dtype, check_one_dtype, check_shape
from gradwire_graph.graph import OPS, Gradients, Node, Op, Stackwise, apply, where
from gradwire_graph.ops import tail_values
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.library import LibraryOp, scipy_module
from gradwire_proto.dtypes import FLOAT64, REAL, Array
from gradwire_proto.errors import UnsupportedError
from gradwire_proto.spec import Spec

_Slopes = TypeVar("_Slopes", bound=Callable[..., "Node | Gradients"])
_ROOT_PI, _ROOT_TWO_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)
# log x − ψ(x) for a large x, as the weight of each power of 1/x.
_DIGAMMA_SERIES = {1: 1 / 2, 2: 1 / 12, 4: -1 / 120, 6: 1 / 252, 8: -1 / 240, 10: 1 / 132, 12: -691 / 32760, 14: 1 / 12}


class Special(Op):
    """A special function of each element."""


class ScipySpecial(Special):
    slopes: ClassVar[Callable[..., "Node | Gradients"]]  # from the result and the inputs

    def vjp(self, g: Node, out: Node, *inputs: Node) -> Gradients:
        slopes = self.slopes(out, *inputs)
        return [slope and g * slope for slope in (slopes if isinstance(slopes, Sequence) else [slopes])]


class GeneratedSpecial(ScipySpecial, Elementwise):
    """Kernels compute it, by a formula that the compiler has."""

    takes = REAL

    def evaluate(self, *arrays: Array) -> Any:
        return getattr(scipy_module("special"), self.name)(*arrays)


class HostSpecial(ScipySpecial, LibraryOp):
    """SciPy computes it, even for a GPU, since it has no accurate formula of fixed length. Inputs have one shape."""

    item_rank, on_host, temporaries = 0, True, 8

    def infer(self, x: Spec, *others: Spec) -> Spec:
        check_dtype("an argument", x, REAL)
        check_one_dtype(x, *others)
        for other in others:
            check_shape("an argument", other, x.shape, "the shape of the first")
        return x

    def flops(self, *inputs: Spec) -> int:
        return 2000 * inputs[0].size  # a call takes as long as so many operations of a matrix product

    def evaluate(self, *arrays: Array) -> Any:
        """In double precision, since SciPy's float32 betainc(200, 200, 0.3) is 4% off."""
        wide = [array.astype(FLOAT64, copy=False) for array in arrays]
        routine = getattr(tail_values, self.name, None) or getattr(scipy_module("special"), self.name)
        return routine(*wide).astype(arrays[0].dtype, copy=False)


class Trigamma(GeneratedSpecial):
    """The slope of digamma."""

    name, public = "trigamma", False

    def evaluate(self, x: Array) -> Any:
        return scipy_module("special").zeta(2, x)

    @staticmethod
    def slopes(out: Node, x: Node) -> Node:
        return _of("zeta", x.graph.full(x.shape, 3, x.dtype), x) * -2


class NoDerivative(Stackwise):
    """Stands for a partial derivative that has no formula. It is an error only if a result needs it."""

    name, public = "no_derivative", False
    of: str

    def infer(self, x: Spec) -> Spec:
        return x

    def body(self, x: Node) -> Node:
        raise UnsupportedError(
            f"there is no derivative of {self.of} in gradwire, and here that depends on a variable. To fit it, supply "
            "the derivative with gradwire.custom_vjp. To keep it fixed, make it a number or an argument that is not "
            "differentiated"
        )

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g * out]


def _define(kind: type[ScipySpecial], slopes: _Slopes) -> _Slopes:
    name, arity = slopes.__name__.removeprefix("_"), len(inspect.signature(slopes).parameters) - 1
    type(name.title(), (kind,), {"name": name, "arity": arity, "slopes": staticmethod(slopes)})
    return slopes


def _generated(slopes: _Slopes) -> _Slopes:
    return _define(GeneratedSpecial, slopes)


def on_host(slopes: _Slopes) -> _Slopes:
    return _define(HostSpecial, slopes)


def _of(name: str, *inputs: Node) -> Node:
    return OPS[name]()(*inputs)


def _exp(x: Node) -> Node:
    return apply("exp", x)


def series(x: Node, *terms: float) -> Node:
    """The terms are in rising order."""
    return x * series(x, *terms[1:]) + terms[0] if len(terms) > 1 else x.graph.constant(terms[0], x.dtype)


def _over_x(function: Node, x: Node, sign: int, scaled: bool = False) -> Node:
    """J₁(x) / x, or with a sign of 1 I₁(x) / x, which is smooth at 0."""
    small = abs(x) < 0.03
    tiny = where(small, x, 0)
    near = series(tiny * tiny * sign, 1 / 2, 1 / 16, 1 / 384, 1 / 18432)
    return where(small, near * _exp(-abs(tiny)) if scaled else near, function / where(small, 1, x))


@_generated
def _erf(out: Node, x: Node) -> Node:
    return _exp(-(x * x)) * (2 / _ROOT_PI)


@_generated
def _erfc(out: Node, x: Node) -> Node:
    return -_erf(out, x)


@_generated
def _erfcx(out: Node, x: Node) -> Node:
    """2x·erfcx(x) − 2/√π cancels for large x, so it is taken in double precision, and then from a series."""
    wide = x.astype(FLOAT64)
    large = wide > 7
    inverse = apply("square", 1 / where(large, wide, 1))
    terms = itertools.accumulate(range(1, 30), lambda term, k: -term * (k + 0.5), initial=-1 / _ROOT_PI)
    return where(large, inverse * series(inverse, *terms), wide * 2 * _of("erfcx", wide) - 2 / _ROOT_PI).astype(x.dtype)


@_generated
def _erfinv(out: Node, x: Node) -> Node:
    return _exp(out * out) * (_ROOT_PI / 2)


@_generated
def _erfcinv(out: Node, x: Node) -> Node:
    return -_inverse_tail_slope(out, x)


def _inverse_tail_slope(z: Node, y: Node) -> Node:
    """exp(z²)·√π / 2, where erfc(z) = y. It comes from y, since the exponential would magnify the rounding of z."""
    tail, size = where(y < 1, y, 2 - y), where(y < 1, z, -z)
    return where(tail.equals(0), math.inf, _of("erfcx", size) * (_ROOT_PI / 2) / tail)


@_generated
def _ndtr(out: Node, x: Node) -> Node:
    return _exp(x * x * -0.5) / _ROOT_TWO_PI


@_generated
def _log_ndtr(out: Node, x: Node) -> Node:
    """The density over the distribution function. In the left tail both underflow, and erfcx has their ratio."""
    left = x < 0
    in_tail = (2 / _ROOT_TWO_PI) / _of("erfcx", where(left, x, 0) / -math.sqrt(2))
    return where(left, in_tail, _exp(where(left, 0, x * x * -0.5 - out)) / _ROOT_TWO_PI)


@_generated
def _ndtri(out: Node, x: Node) -> Node:
    return _inverse_tail_slope(out * -math.sqrt(0.5), x * 2) * math.sqrt(8)


@_generated
def _gamma(out: Node, x: Node) -> Node:
    return out * _of("digamma", x)


@_generated
def _rgamma(out: Node, x: Node) -> Node:
    """On the left it comes from the reflection formula, since digamma has poles where this is smooth."""
    left = x < 0.5
    mirrored, angle = where(left, 1 - x, 1), x * math.pi
    turning = apply("cos", angle) - apply("sin", angle) * _of("digamma", mirrored) / math.pi
    return where(left, _of("gamma", mirrored) * turning, -out * _of("digamma", where(left, 1, x)))


@_generated
def _gammaln(out: Node, x: Node) -> Node:
    return _of("digamma", x)


@_generated
def _gammasgn(out: Node, x: Node) -> Gradients:
    return [None]


@_generated
def _digamma(out: Node, x: Node) -> Node:
    return Trigamma()(x)


@on_host
def _zeta(out: Node, s: Node, x: Node) -> Gradients:
    return NoDerivative("zeta by its first argument")(s), -s * _of("zeta", s + 1, x)


@_generated
def _betaln(out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return _betaln_slope(a, b), _betaln_slope(b, a)


def _betaln_slope(x: Node, other: Node) -> Node:
    """ψ(x) − ψ(x + other). Close negative numbers are reflected, and their cotangents make one quotient."""
    start, step = x.astype(FLOAT64), other.astype(FLOAT64)
    right, left = (start > 0) & (start + step > 0), abs(step) < -start
    rise = digamma_rise(where(right, start, where(left, 1 - start, 1)), where(right, step, where(left, -step, 1)))
    first, second, between = (apply("sin", where(left, each, 0.5) * math.pi) for each in (start, start + step, step))
    rise += where(left, between / first / second * math.pi, 0)
    return where(right | left, -rise, _of("digamma", start) - _of("digamma", start + step)).astype(x.dtype)


def digamma_rise(x: Node, step: Node) -> Node:
    """ψ(x + step) − ψ(x), where both are positive, without subtracting, since a small step would be lost.

    The recurrence moves x up by ten, and from there each term of the asymptotic series has a difference of its own.
    """
    total = apply("log1p", step / (x + 10))
    for k in range(10):
        total += step / (x + k + step) / (x + k)
    u, v = 1 / (x + 10), 1 / (x + 10 + step)
    difference = first = step * v * u  # of uᵖ and vᵖ, for each power in turn
    for power in range(1, max(_DIGAMMA_SERIES) + 1):
        if power in _DIGAMMA_SERIES:
            total += difference * _DIGAMMA_SERIES[power]
        first *= u
        difference = difference * v + first
    return total


@on_host
def _beta(out: Node, a: Node, b: Node) -> Gradients:
    return [out * slope for slope in _betaln(out, a, b)]


@_generated
def _j0(out: Node, x: Node) -> Node:
    return -_of("j1", x)


@_generated
def _j1(out: Node, x: Node) -> Node:
    return _of("j0", x) - _over_x(out, x, -1)


@_generated
def _y0(out: Node, x: Node) -> Node:
    return -_of("y1", x)


@_generated
def _y1(out: Node, x: Node) -> Node:
    return _of("y0", x) - out / x


@_generated
def _i0(out: Node, x: Node) -> Node:
    return _of("i1", x)


@_generated
def _i1(out: Node, x: Node) -> Node:
    return _of("i0", x) - _over_x(out, x, 1)


def _scaled_bessel_slope(x: Node, order: int, sign: int, nearby: Callable[[Node], Node]) -> Node:
    """Of I, with a sign of −1, or of K. The usual formula cancels more as x grows, so a series takes over from it."""
    wide = x.astype(FLOAT64)
    far = abs(wide) > 25
    inverse = 1 / abs(where(far, wide, 1))
    terms = [math.sqrt(math.pi / 2) if sign > 0 else 1 / _ROOT_TWO_PI]
    for k in range(1, 24):
        terms.append(terms[-1] * sign * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    slope = series(inverse, *[-(k + 0.5) * term for k, term in enumerate(terms)]) * apply("sqrt", inverse) * inverse
    return where(far, slope if order else slope * apply("sign", wide), nearby(wide)).astype(x.dtype)


@_generated
def _i0e(out: Node, x: Node) -> Node:
    return _scaled_bessel_slope(x, 0, -1, lambda x: _of("i1e", x) - apply("phase", x) * _of("i0e", x))


@_generated
def _i1e(out: Node, x: Node) -> Node:
    def nearby(x: Node) -> Node:
        return _of("i0e", x) - _over_x(_of("i1e", x), x, 1, scaled=True) - apply("phase", x) * _of("i1e", x)

    return _scaled_bessel_slope(x, 1, -1, nearby)


@_generated
def _k0(out: Node, x: Node) -> Node:
    return -_of("k1", x)


@_generated
def _k1(out: Node, x: Node) -> Node:
    return -_of("k0", x) - out / x


@_generated
def _k0e(out: Node, x: Node) -> Node:
    return _scaled_bessel_slope(x, 0, 1, lambda x: _of("k0e", x) - _of("k1e", x))


@_generated
def _k1e(out: Node, x: Node) -> Node:
    return _scaled_bessel_slope(x, 1, 1, lambda x: _of("k1e", x) * (1 - 1 / x) - _of("k0e", x))
