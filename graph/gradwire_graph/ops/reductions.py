"""Reductions over some axes, which are dropped."""

import math
from typing import Any, ClassVar

import numpy as np

from gradwire_graph.checks import Shape, check_dtype, shape_error
from gradwire_graph.graph import OPS, Gradients, Node, Op, Step, apply, kept_shape, where
from gradwire_graph.ops.elementwise import Exponent, StopGradient, clip, largest_part, partwise
from gradwire_graph.ops.gradient_op import in_double
from gradwire_graph.ops.scaled import two_to
from gradwire_proto import dtypes
from gradwire_proto.dtypes import ALL, EXACT, FLOAT64, INEXACT, INT32, INT64, REAL, Array, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Reduction(Op):
    takes: ClassVar[tuple[DType, ...]] = INEXACT
    axes: Shape  # in order, and not negative

    def infer(self, x: Spec) -> Spec:
        check_dtype("x", x, self.takes)
        if sorted_axes(x.shape, self.axes) != self.axes:
            raise InvalidArgumentError(f"axes {self.axes} must be in order, and not negative")
        return Spec([dim for axis, dim in enumerate(x.shape) if axis not in self.axes], x.dtype)

    def evaluate(self, x: Array) -> Any:
        # Across rows NumPy adds one after another, which in single precision would lose a long sum's digits.
        wide = dtypes.compute_dtype(x.dtype, FLOAT64) if x.dtype in INEXACT else x.dtype
        return getattr(np, self.name)(x, self.axes, dtype=wide)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [self.gradient(g.reshape(kept_shape(x.shape, self.axes)), x).broadcast_to(x.shape)]

    def batch(self, x: Node) -> Node:
        return type(self)(tuple([axis + 1 for axis in self.axes]))(x)

    def gradient(self, g: Node, x: Node) -> Node:
        """From a cotangent that has kept the axes. What it shares with the forward pass is computed once."""
        raise NotImplementedError

    def _kept(self, kind: str, x: Node) -> Node:
        return x.reduce(kind, *self.axes, keepdims=True)

    def _dropped(self, kept: Node) -> Node:
        return kept.reshape(tuple(dim for axis, dim in enumerate(kept.shape) if axis not in self.axes))

    def _shared(self, g: Node, among: Node) -> Node:
        return where(among, _divide(g, count(among, self.axes, g.real.dtype).astype(g.real.dtype)), 0)


class Sum(Reduction):
    name, takes = "sum", ALL
    is_linear = True

    def gradient(self, g: Node, x: Node) -> Node:
        return g


class Mean(Reduction):
    name = "mean"
    is_linear = True

    def body(self, x: Node) -> Node:
        return _divide(Sum(self.axes)(x), self._count(x))

    def gradient(self, g: Node, x: Node) -> Node:
        return _divide(g, self._count(x))

    def _count(self, x: Node) -> float:
        return float(math.prod(x.shape[axis] for axis in self.axes))


class NanSum(Reduction):
    name = "nansum"

    def body(self, x: Node) -> Node:
        return Sum(self.axes)(where(apply("isnan", x), 0, x))

    def gradient(self, g: Node, x: Node) -> Node:
        return where(apply("isnan", x), 0, g)


class NanMean(Reduction):
    name = "nanmean"

    def evaluate(self, x: Array) -> Any:
        # NumPy's own warns of a slice that is all NaN.
        return NanSum(self.axes).evaluate(x) / np.sum(~np.isnan(x), self.axes)

    def body(self, x: Node) -> Node:
        return _divide(NanSum(self.axes)(x), Sum(self.axes)((~apply("isnan", x)).astype(x.real.dtype)))

    def gradient(self, g: Node, x: Node) -> Node:
        return self._shared(g, ~apply("isnan", x))


class Extreme(Reduction):
    takes = REAL + EXACT

    def infer(self, x: Spec) -> Spec:
        spec = super().infer(x)
        check_not_empty(self.name, x.shape, self.axes)
        return spec

    def evaluate(self, x: Array) -> Any:
        return getattr(np, self.name)(x, self.axes)

    def gradient(self, g: Node, x: Node) -> Node:
        """The elements that tie for the extreme share g. If there are NaNs, they share it."""
        return self._shared(g, x.equals(self._kept(self.name, x)) | apply("isnan", x))


class Max(Extreme):
    name = "max"


class Min(Extreme):
    name = "min"


class Prod(Reduction):
    name, takes = "prod", ALL

    def gradient(self, g: Node, x: Node) -> Node:
        # Its formula divides, and so has no derivative at a zero. It stays in one piece, which has a rule of its own.
        return OPS["reduce_grad"](kind=self.name, axes=self.axes)(x, g)  # type: ignore[call-arg]

    def jvp(self, tangents: tuple[Node], x: Node) -> tuple[Step, Gradients]:
        others = self.gradient(x.graph.full(kept_shape(x.shape, self.axes), 1, x.dtype), x)
        return self.results(x), [Sum(self.axes)(tangents[0] * others.conj())]


class FrobeniusNorm(Reduction):
    name = "frobenius_norm"

    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, dtypes.real_dtype(x.dtype))

    def evaluate(self, x: Array) -> Any:
        sizes = np.abs(x).astype(FLOAT64)
        return np.where(np.isnan(x).any(self.axes), np.nan, np.hypot.reduce(_flattened(sizes, self.axes), -1))

    def body(self, x: Node) -> Node:
        if not x.spec.size:
            return Sum(self.axes)(x.real)
        if x.real.dtype != FLOAT64:
            return self._dropped(_norm(in_double(x), self.axes).astype(x.real.dtype))
        _, norm, unit = _scaled_norm(x, self.axes)
        return self._dropped(norm * unit)

    def gradient(self, g: Node, x: Node) -> Node:
        """Re(g)·x/‖x‖, and 0 where x = 0."""
        if not x.spec.size:
            return x
        zero = _scaled_norm(x, self.axes)[1].equals(0)
        weight = where(zero & ~apply("isfinite", g.real), 0, g.real)
        return partwise(lambda part: part * weight, Normalise(self.axes)(x))


class Normalise(Op):
    """x / ‖x‖, with the norm over some axes. It is 0 where x = 0, with a derivative of NaN, as `Phase` is."""

    name, public = "normalise", False
    axes: Shape

    def infer(self, x: Spec) -> Spec:
        return x

    def body(self, x: Node) -> Node:
        scaled, norm, _ = _scaled_norm(x, self.axes)
        over_norm = where(norm.equals(0), 0, where(apply("isfinite", norm), 1 / norm, math.nan))
        return partwise(lambda part: part * over_norm, scaled)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        norm = x.reduce("frobenius_norm", *self.axes, keepdims=True)
        across = g - out * (out.conj() * g).real.reduce("sum", *self.axes, keepdims=True)
        return [_divide(across, where(norm.equals(0), math.nan, norm))]

    def batch(self, x: Node) -> Node:
        return Normalise(tuple([axis + 1 for axis in self.axes]))(x)


class LogSumExp(Reduction):
    name, takes = "logsumexp", REAL

    def evaluate(self, x: Array) -> Any:
        return np.logaddexp.reduce(_flattened(x.astype(FLOAT64), self.axes), -1)

    def body(self, x: Node) -> Node:
        if not x.spec.size:
            return apply("log", Sum(self.axes)(x))
        peak, weights = self._weights(x)
        return self._dropped(apply("log", self._kept("sum", weights)) + peak)

    def gradient(self, g: Node, x: Node) -> Node:
        """g·softmax(x). Elements at +inf share g, and those at −inf get 0, even if all are."""
        if not x.spec.size:
            return x
        peak, weights = self._weights(x)
        left_out = (x - where(peak.equals(-math.inf), 0, peak)).equals(-math.inf)
        share = where(left_out, 0, weights) * (g / self._kept("sum", weights))
        # Only an infinite g needs this. In forward mode it would hide the infinite tangent of a logarithm of 0.
        return where(left_out & ~apply("isfinite", g), 0, share)

    def _weights(self, x: Node) -> tuple[Node, Node]:
        """The largest element, and the exponential of each one's distance from it."""
        peak = StopGradient()(self._kept("max", x))  # it cancels
        ties_at_infinity = x.equals(where(apply("isfinite", peak), math.nan, peak))
        return peak, apply("exp", where(ties_at_infinity, 0, x - peak))


def sorted_axes(shape: Shape, axes: Shape | None) -> Shape:
    """None is every axis."""
    rank = len(shape)
    if axes is None:
        return tuple(range(rank))
    seen: set[int] = set()
    for axis in axes:
        if not -rank <= axis < rank:
            raise shape_error(f"axis {axis} is out of range for x with shape {shape}")
        if axis % rank in seen:
            raise InvalidArgumentError(f"axis {axis} is a duplicate: axis {axis % rank} of x is listed twice")
        seen.add(axis % rank)
    return tuple(sorted(seen))


def count(found: Node, axes: Shape, tested: DType) -> Node:
    """How many are true along some axes, which are kept. Integers as wide as what was tested fit its vectors."""
    is_narrow = tested.itemsize <= INT32.itemsize and math.prod(found.shape[axis] for axis in axes) < 2**31
    return found.astype(INT32 if is_narrow else INT64).reduce("sum", *axes, keepdims=True)


def check_not_empty(kind: str, shape: Shape, axes: Shape) -> None:
    for axis in axes:
        if shape[axis] == 0:
            raise shape_error(f"x has shape {shape}, and {kind} of the empty axis {axis} is undefined")


def _scaled_norm(x: Node, axes: Shape) -> tuple[Node, Node, Node]:
    """x in a unit that keeps its squares in range, the norm of that, and the unit.

    The squares of single-precision numbers fit a double as they are, which saves a pass to find the largest.
    """
    real, limit = x.real.dtype, np.finfo(x.dtype).maxexp - 2
    size = largest_part(x).reduce("max", *axes, keepdims=True) if real == FLOAT64 else _norm(in_double(x), axes)
    power = clip(Exponent()(size), -limit, limit)
    scaled = partwise(lambda part: part * two_to(-power, real), x)
    norm = _norm(scaled, axes) if real == FLOAT64 else (size * two_to(-power, FLOAT64)).astype(real)
    return scaled, norm, two_to(power, real)


def _norm(x: Node, axes: Shape) -> Node:
    squares = x.real * x.real + x.imag * x.imag if x.is_complex else x * x
    return apply("sqrt", squares.reduce("sum", *axes, keepdims=True))


def _divide(z: Node, by: Node | float) -> Node:
    return partwise(lambda part: part / by, z)


def _flattened(x: Array, axes: Shape) -> Array:
    """With the reduced axes as one, at the end."""
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes))
