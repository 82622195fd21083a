"""Functions of each element, named as in NumPy, with their derivatives as PyTorch has them.

An op's inputs have one dtype, and broadcast by NumPy's rules.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from gradwire_graph.checks import broadcast_shapes, check_dtype, check_one_dtype
from gradwire_graph.graph import Gradients, Node, Op, Stackwise, apply, where
from gradwire_graph.ops.shape_ops import unbatched, with_rank
from gradwire_graph.ops.sources import value_of
from gradwire_proto import dtypes
from gradwire_proto.dtypes import ALL, BOOL, COMPLEX, EXACT, FLOAT32, INEXACT, INT32, REAL, Array, DType, real_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_Rule = TypeVar("_Rule", bound=Callable[..., Gradients])

_NUMBERS = INEXACT + EXACT[1:]
_ORDERED = REAL + EXACT


class Elementwise(Op):
    takes: ClassVar[tuple[DType, ...]] = ALL

    @staticmethod
    def gives(dtype: DType) -> DType:
        return dtype

    def infer(self, *inputs: Spec) -> Spec:
        dtype = check_one_dtype(*inputs)
        check_dtype("an argument", inputs[0], self.takes)
        return Spec(broadcast_shapes(*[each.shape for each in inputs]), self.gives(dtype))

    def evaluate(self, *arrays: Array) -> Any:
        return getattr(np, self.name)(*arrays)

    def batch(self, *inputs: Node) -> Node:
        rank = max(len(x.shape) for x in inputs) - 1
        return self(*[unbatched(x) or with_rank(x, rank) for x in inputs])


def _define(name: str, arity: int, takes: tuple[DType, ...], gives: Callable[[DType], DType], **more: Any) -> None:
    members = {"name": name, "arity": arity, "takes": takes, "gives": staticmethod(gives)}
    type(name.title().replace("_", ""), (Elementwise,), members | more)


def _op(
    name: str, takes: tuple[DType, ...], gives: Callable[[DType], DType] = np.dtype, **properties: bool
) -> Callable[[_Rule], _Rule]:
    """Defines an op from its derivative, which takes the cotangent, the result and the inputs."""

    def define(vjp: _Rule) -> _Rule:
        _define(name, len(inspect.signature(vjp).parameters) - 2, takes, gives, vjp=staticmethod(vjp), **properties)
        return vjp

    return define


for _names, _arity, _takes in (
    ("equal not_equal", 2, ALL),
    ("less less_equal greater greater_equal", 2, _ORDERED),
    ("logical_and logical_or", 2, (BOOL,)),
    ("logical_not", 1, (BOOL,)),
    ("isnan isfinite", 1, ALL),
):
    for _name in _names.split():
        _define(_name, _arity, _takes, lambda _: BOOL)


@_op("add", ALL, is_linear=True)
def _add(g: Node, out: Node, a: Node, b: Node) -> Gradients:
    return g, g


@_op("subtract", _NUMBERS, is_linear=True)
def _subtract(g: Node, out: Node, a: Node, b: Node) -> Gradients:
    return g, -g


@_op("multiply", ALL)
def _multiply(g: Node, out: Node, a: Node, b: Node) -> Gradients:
    return g * b.conj(), g * a.conj()


@_op("divide", INEXACT)
def _divide(g: Node, out: Node, a: Node, b: Node) -> Gradients:
    da = g / b.conj()
    return da, -(da * out.conj())


@_op("power", INEXACT)
def _power(g: Node, out: Node, x: Node, y: Node) -> Gradients:
    """x⁰ is constant in x, and 0ʸ in y. The formulas get harmless arguments only where they would give 0·inf."""
    lowered = y - 1
    if not value_of(y):
        lowered = where(y.equals(0) & ~(largest_part(x) >= np.finfo(x.dtype).tiny), 0, lowered)
    logarithm = apply("log", where(x.equals(0) & (y.real >= 0), 1, x))
    lower = apply("power", x, lowered)
    slope, known, dy = y * lower, value_of(y), g * (out * logarithm).conj()
    if known is not None and (known == 0 or known.real >= 1):
        return g * slope.conj() if known else None, dy
    # xʸ⁻¹ may be out of range when the gradient is not, as in log(x⁻³) for a large x. And y − 1 rounds a small y.
    from_result = is_normal(out) & ~x.equals(0) & (~is_normal(lower) | (largest_part(y) < 0.5))
    slope = where(from_result, y * out / where(from_result, x, 1), slope)
    divides_last = from_result & ~is_normal(slope)
    return g * where(divides_last, y * out, slope).conj() / where(divides_last, x, 1).conj(), dy


@_op("negative", _NUMBERS, is_linear=True)
def _negative(g: Node, out: Node, x: Node) -> Gradients:
    return [-g]


@_op("square", _NUMBERS)
def _square(g: Node, out: Node, x: Node) -> Gradients:
    return [g * (x + x).conj()]


@_op("sqrt", INEXACT)
def _sqrt(g: Node, out: Node, x: Node) -> Gradients:
    return [g / (out + out).conj()]


@_op("exp", INEXACT)
def _exp(g: Node, out: Node, x: Node) -> Gradients:
    return [g * out.conj()]


@_op("expm1", INEXACT)
def _expm1(g: Node, out: Node, x: Node) -> Gradients:
    return [g * apply("exp", x).conj()]


@_op("log", INEXACT)
def _log(g: Node, out: Node, x: Node) -> Gradients:
    return [g / x.conj()]


@_op("log1p", INEXACT)
def _log1p(g: Node, out: Node, x: Node) -> Gradients:
    return [g / (x + 1).conj()]


@_op("tanh", INEXACT)
def _tanh(g: Node, out: Node, x: Node) -> Gradients:
    return [g * SechSquared()(x).conj()]


@_op("sin", INEXACT)
def _sin(g: Node, out: Node, x: Node) -> Gradients:
    return [g * apply("cos", x).conj()]


@_op("cos", INEXACT)
def _cos(g: Node, out: Node, x: Node) -> Gradients:
    return [-(g * apply("sin", x).conj())]


@_op("absolute", ALL, real_dtype)
def _absolute(g: Node, out: Node, x: Node) -> Gradients:
    return [partwise(lambda part: g * part, Phase()(x))]


@_op("sign", REAL + EXACT[1:], stops_derivatives=True)
def _sign(g: Node, out: Node, x: Node) -> Gradients:
    return [None]


@_op("maximum", _ORDERED)
def _maximum(g: Node, out: Node, a: Node, b: Node) -> Gradients:
    shared = where(a.equals(b), g * 0.5, g)
    return where(a < b, 0, shared), where(b < a, 0, shared)


@_op("minimum", _ORDERED)
def _minimum(g: Node, out: Node, a: Node, b: Node) -> Gradients:
    return _maximum(g, out, b, a)


@_op("conjugate", COMPLEX, is_linear=True)
def _conjugate(g: Node, out: Node, z: Node) -> Gradients:
    return [g.conj()]


@_op("real", COMPLEX, real_dtype, is_linear=True)
def _real(g: Node, out: Node, z: Node) -> Gradients:
    return [g]


@_op("imag", COMPLEX, real_dtype, is_linear=True)
def _imag(g: Node, out: Node, z: Node) -> Gradients:
    return [apply("complex", 0, g)]


class Complex(Elementwise):
    """A complex number from its real and imaginary parts."""

    name, arity, takes = "complex", 2, (FLOAT32, dtypes.FLOAT64)
    is_linear = True

    @staticmethod
    def gives(dtype: DType) -> DType:
        return dtypes.compute_dtype(dtype, dtypes.COMPLEX64)

    def evaluate(self, real: Array, imag: Array) -> Array:
        out = np.empty(np.broadcast_shapes(real.shape, imag.shape), self.gives(real.dtype))
        out.real, out.imag = real, imag
        return out

    def vjp(self, g: Node, out: Node, real: Node, imag: Node) -> Gradients:
        return g.real, g.imag


class Where(Elementwise):
    name, arity = "where", 3
    is_linear = True

    def infer(self, condition: Spec, a: Spec, b: Spec) -> Spec:
        check_dtype("the condition", condition, (BOOL,))
        return Spec(broadcast_shapes(condition.shape, a.shape, b.shape), check_one_dtype(a, b))

    def vjp(self, g: Node, out: Node, condition: Node, a: Node, b: Node) -> Gradients:
        return None, where(condition, g, 0), where(condition, 0, g)


class LogAddExp(Elementwise):
    name, arity, takes = "logaddexp", 2, REAL

    def body(self, a: Node, b: Node) -> Node:
        return apply("maximum", a, b) + apply("log1p", apply("exp", -abs(self._difference(a, b))))

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        difference = self._difference(a, b)
        return g * Expit()(difference), g * Expit()(-difference)

    @staticmethod
    def _difference(a: Node, b: Node) -> Node:
        """Two equal infinities have none to take."""
        return where(a.equals(b) & apply("isnan", a - b), 0, a - b)


class Expit(Elementwise):
    """1 / (1 + exp(−x))"""

    name, takes = "expit", REAL

    def evaluate(self, x: Array) -> Any:
        return np.exp(np.minimum(x, 0)) / (np.exp(-np.abs(x)) + 1)

    def body(self, x: Node) -> Node:
        ratio = apply("exp", -abs(x))
        larger = 1 / (ratio + 1)
        return where(x < 0, ratio * larger, larger)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g * (out * self(-x))]


class SechSquared(Elementwise):
    """The slope of tanh. As 1 − tanh² x it would lose all its digits in the tails."""

    name, public, takes = "sech_squared", False, INEXACT

    def evaluate(self, x: Array) -> Any:
        return np.where(np.abs(x.real) > math.log(np.finfo(x.dtype).max), 0, (1 / np.cosh(x)) ** 2)

    def body(self, x: Node) -> Node:
        root = apply("exp", where(x.real < 0, x, -x))
        return apply("square", (root + root) / (root * root + 1))

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g * (out * apply("tanh", x) * -2).conj()]


class Phase(Stackwise):
    """x / |x|, and 0 at 0. Unlike that of `sign`, its derivative is NaN there.

    The slope of |x| is only taken to be 0 at 0. A second derivative through that would be wrong, as for cos |x|.
    """

    name = "phase"

    def infer(self, x: Spec) -> Spec:
        check_dtype("an argument", x)
        return x

    def body(self, x: Node) -> Node:
        if not x.is_complex:
            return apply("sign", x)
        # |x| itself may overflow, or lose its digits among the subnormal numbers.
        scaled = partwise(lambda part: part / largest_part(x), x)
        size = apply("sqrt", scaled.real * scaled.real + scaled.imag * scaled.imag)
        return partwise(lambda part: where(x.equals(0), 0, part / size), scaled)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        zero = x.equals(0)
        if not x.is_complex:
            return [g * where(zero, math.nan, x.graph.constant(0, x.dtype))]
        root = apply("sqrt", where(zero, math.nan, abs(x)))  # 1 / |x| may overflow
        turn = (out.conj() * g).imag / root
        return [apply("complex", -out.imag / root * turn, out.real / root * turn)]


class StopGradient(Stackwise):
    name = "stop_gradient"
    stops_derivatives = True

    def infer(self, x: Spec) -> Spec:
        return x

    def body(self, x: Node) -> Node:
        return x

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [None]


class Cast(Elementwise):
    name = "cast"
    is_linear = True
    dtype: DType

    def infer(self, x: Spec) -> Spec:
        if x.dtype in COMPLEX and self.dtype not in COMPLEX:
            raise InvalidArgumentError(
                f"a cast from {x.dtype} to {self.dtype} would drop the imaginary part; take .real first"
            )
        return Spec(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        dtypes.round_into(out := np.empty(x.shape, self.dtype), x)
        return out

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g]


class Round(Stackwise):
    """The nearest values that a 16-bit dtype has, as float32. The cotangent is not rounded."""

    name, public = "round", False
    is_linear = True
    dtype: DType

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, FLOAT32)

    def body(self, x: Node) -> Node:
        return x.astype(self.dtype).astype(FLOAT32)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g]


class Exponent(Elementwise):
    """The power of two that `frexp` gives. It is 0 for zero, infinity and NaN."""

    name, public, takes = "exponent", False, (FLOAT32, dtypes.FLOAT64)

    @staticmethod
    def gives(dtype: DType) -> DType:
        return INT32

    def evaluate(self, x: Array) -> Array:
        return np.where(np.isfinite(x), np.frexp(x)[1], 0)


class Mantissa(Elementwise):
    """The fraction that `frexp` gives. It is 1 for zero, infinity and NaN, but −1 for −inf."""

    name, public, takes = "mantissa", False, (FLOAT32, dtypes.FLOAT64)

    def evaluate(self, x: Array) -> Array:
        return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[0], np.where(x < 0, -1, 1).astype(x.dtype))

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [Ldexp()(g, -Exponent()(x))]


class Ldexp(Elementwise):
    """A real number times two to an int32 power, rounded once."""

    name, arity, public = "ldexp", 2, False

    def infer(self, x: Spec, power: Spec) -> Spec:
        return Spec(broadcast_shapes(x.shape, power.shape), x.dtype)

    def vjp(self, g: Node, out: Node, x: Node, power: Node) -> Gradients:
        return self(g, power), None


def partwise(function: Callable[[Node], Node], z: Node) -> Node:
    """A real function of each part. Complex arithmetic would turn an inf in one part into a NaN in the other."""
    return apply("complex", function(z.real), function(z.imag)) if z.is_complex else function(z)


def largest_part(z: Node) -> Node:
    """Within a factor of √2 of |z|, and never an overflow."""
    return apply("maximum", abs(z.real), abs(z.imag)) if z.is_complex else abs(z)


def is_normal(z: Node) -> Node:
    """Whether it is finite, and large enough to have all its digits."""
    return apply("isfinite", z) & (largest_part(z) >= float(np.finfo(z.dtype).tiny))


def clip(x: Node, least: float, most: float) -> Node:
    return apply("minimum", apply("maximum", x, least), most)
