"""The gradients of reductions. All but the product's are the forward ops' own rules."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire_graph.checks import Shape, check_cotangent_dtype, check_dtype
from gradwire_graph.graph import Node, apply, kept_shape, where
from gradwire_graph.ops import reductions
from gradwire_graph.ops.elementwise import clip, partwise
from gradwire_graph.ops.gradient_op import Gradient, in_double
from gradwire_graph.ops.scaled import regular_product, split, two_to
from gradwire_graph.ops.shape_ops import Concatenate
from gradwire_proto.dtypes import ALL, COMPLEX, INEXACT, INT32, REAL, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# Each kind's forward op, and the dtypes in which that has a gradient.
_FORWARD: dict[str, tuple[type[reductions.Reduction], tuple[DType, ...]]] = {
    "sum": (reductions.Sum, ALL),
    "mean": (reductions.Mean, INEXACT),
    "nansum": (reductions.NanSum, INEXACT),
    "nanmean": (reductions.NanMean, INEXACT),
    "max": (reductions.Max, REAL),
    "min": (reductions.Min, REAL),
    "amax": (reductions.Max, REAL),
    "amin": (reductions.Min, REAL),
    "prod": (reductions.Prod, INEXACT),
    "frobenius_norm": (reductions.FrobeniusNorm, INEXACT),
    "logsumexp": (reductions.LogSumExp, REAL),
}
KINDS = {kind: allowed for kind, (_, allowed) in _FORWARD.items()}


class ReduceGrad(Gradient):
    name, params, dtypes = "reduce_grad", ("kind", "axes"), ALL
    tensors = required = ("x", "out_grad")
    kind: str
    axes: Shape | None  # in any order, and perhaps negative; None is all

    @property
    def unread(self) -> tuple[str, ...]:
        return ("x",) if self.kind in ("sum", "mean") else ()

    @property
    def moves_only(self) -> bool:
        return self.kind == "sum"

    def check(self, x: Spec, out_grad: Spec) -> Spec:
        kind = self.kind
        if kind not in KINDS:
            raise InvalidArgumentError(f"kind is {kind!r}; expected one of {', '.join(KINDS)}")
        if x.dtype in COMPLEX and x.dtype not in KINDS[kind]:
            raise InvalidArgumentError(f"x has dtype {x.dtype}, but {kind} is defined for real numbers only")
        check_dtype("x", x, KINDS[kind])
        check_cotangent_dtype("out_grad", out_grad, "x", x, KINDS[kind])

        axes = reductions.sorted_axes(x.shape, self.axes)
        if issubclass(_FORWARD[kind][0], reductions.Extreme):
            reductions.check_not_empty(kind, x.shape, axes)
        kept = kept_shape(x.shape, axes)
        dropped = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)
        if out_grad.shape not in (kept, dropped):
            expected = f"{dropped} or {kept}" if axes else f"{dropped}"
            raise InvalidArgumentError(
                f"out_grad has shape {out_grad.shape}; expected {expected}, "
                f"for {kind} over axes {axes} of x with shape {x.shape}"
            )
        return x

    def wire_params(self, *inputs: Spec) -> dict[str, Any]:
        return {"kind": self.kind, "axes": reductions.sorted_axes(inputs[0].shape, self.axes)}

    def as_items(self, *inputs: Spec) -> tuple[int, Gradient, list[Shape]]:
        """The leading axes that it keeps count the items. Neighbours that are both reduced, or both kept, merge."""
        shape, axes = inputs[0].shape, reductions.sorted_axes(inputs[0].shape, self.axes)
        long_axes = [axis for axis, dim in enumerate(shape) if dim > 1]
        runs = [
            (is_reduced, math.prod(shape[axis] for axis in run))
            for is_reduced, run in itertools.groupby(long_axes, axes.__contains__)
        ]
        count = runs.pop(0)[1] if runs and not runs[0][0] else 1
        item = tuple(length for _, length in runs) or (1,)
        reduced = tuple(range(0, len(item), 2))
        return count, ReduceGrad(self.kind, reduced), [item, kept_shape(item, reduced)]

    def formula(self, x: Node, out_grad: Node) -> Node:
        axes = reductions.sorted_axes(x.shape, self.axes)
        g = out_grad.reshape(kept_shape(x.shape, axes))
        if self.kind == "prod":
            return _times_the_others(g, x, axes)
        return _FORWARD[self.kind][0](axes).gradient(g, x).broadcast_to(x.shape)

    def smooth_body(self, x: Node, out_grad: Node) -> Node | Sequence[Node]:
        if self.kind != "prod" or not x.spec.size:
            return self.body(x, out_grad)
        others, product = x.graph.full(x.shape, 1, x.dtype), in_double(x)
        for axis in (axes := reductions.sorted_axes(x.shape, self.axes)):
            along, product = _others_by_halves(product, axis)
            others *= along
        return (out_grad.reshape(kept_shape(x.shape, axes)) * others.conj()).astype(x.dtype)

    def batch(self, *inputs: Node) -> Node:
        axes = reductions.sorted_axes(inputs[0].shape[1:], self.axes)
        return ReduceGrad(self.kind, tuple([axis + 1 for axis in axes]))(*inputs)


def _others_by_halves(x: Node, axis: int) -> tuple[Node, Node]:
    """The product of each element's others along an axis, and that of all. It never divides, so zeros are safe."""
    length, half = x.shape[axis], (x.shape[axis] + 1) // 2
    if length == 1:
        return x.graph.full(x.shape, 1, x.dtype), x
    first, second = x.part(axis, 0, half), x.part(axis, half, length)
    if length % 2:
        second = Concatenate(axis)(second, x.graph.full(kept_shape(x.shape, (axis,)), 1, x.dtype))
    others, product = _others_by_halves(first * second, axis)
    return Concatenate(axis)(others * second, (others * first).part(axis, 0, length - half)), product


def _times_the_others(g: Node, x: Node, axes: Shape) -> Node:
    """g·conj(the product of the other elements), wherever that can be represented.

    It is the product of all over each element. Partial products may overflow or underflow when the answer does not, so
    that product is a mantissa and a power of two. Zeros, infinities and NaNs are left out of it, and counted.
    """
    (product, power), (g, g_power) = regular_product(x, axes), split(g)
    mantissa = (product.conj() * g).astype(x.dtype)
    numerator, factor = _within_range(mantissa, power + g_power.astype(power.dtype))
    if x.is_complex:  # a complex infinity has no sign to carry into a product, so it counts as NaN
        left_out = {"0": x.equals(0), "nan": ~apply("isfinite", x)}
    else:
        left_out = {"0": x.equals(0), "inf": abs(x).equals(math.inf), "nan": apply("isnan", x)}
    counts = {value: reductions.count(found, axes, x.real.dtype) for value, found in left_out.items()}

    def in_full(z: Node) -> Node:
        return partwise(lambda part: part * factor * factor, z)

    def with_left_out(usual: Node, own: str | None) -> Node:
        """For an element whose value is `own`: the 0, inf or NaN that the others make of the product, if they do."""
        others = x.graph.constant(1, x.real.dtype)
        for value, count in counts.items():
            others = where(count > (1 if value == own else 0), others * float(value), others)
        return where(others.equals(1), usual, partwise(lambda part: part * others, mantissa))

    dx = in_full(with_left_out(numerator, None) / x.conj())
    for value, found in left_out.items():
        result = with_left_out(in_full(numerator), value)
        if value == "inf":  # the product has this element's sign too
            dx = where(x.equals(math.inf), result, where(x.equals(-math.inf), -result, dx))
        else:
            dx = where(found, result, dx)
    return dx


def _within_range(mantissa: Node, power: Node) -> tuple[Node, Node]:
    """A number as n·f², where both are normal numbers and f is a power of two, usually 1.

    n is as near to it as it can be, so n / x overflows or underflows only if the number itself over x does.
    """
    dtype = mantissa.real.dtype
    limit = np.finfo(dtype).maxexp - 4
    power = clip(power, -3 * limit, 3 * limit).astype(INT32)  # further out, every quotient is 0 or inf
    half_of_excess = apply("right_shift", power - clip(power, -limit, limit), 1)
    within = two_to(power - half_of_excess * 2, dtype)
    return partwise(lambda part: part * within, mantissa), two_to(half_of_excess, dtype)
