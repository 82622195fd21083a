"""Norms and roots at zero. Each is a cone there, and has more than two sides.

Near the path, such a distance r is ℓ + w²/2ℓ, with ℓ the length along the path and w that across it. A function that is
smooth at the tip, as cos r is, has a slope by r that shrinks with ℓ. So the second term stays finite in its Hessian.
"""

import math
from collections.abc import Callable

import numpy as np

from gradwire_graph.graph import Gradients, Node, Op, Stackwise, Step, apply, where
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.ties.path import Sides, Slope, Steered, slopes
from gradwire_proto.spec import Spec

# A slope by r counts as zero if it is within so many roundings of how fast it rises.
_ROUNDING = 100


class Across(Stackwise):
    """(w², the slope of ℓ, a mask of the tips): zero. It stands for w²/2ℓ in one backward pass.

    That pass must itself run `Along` the path, since the limit of the cotangent over ℓ is the ratio of their slopes.
    """

    name, arity, public = "across", 3, False
    passes: int  # those of `Along` that are still to come, after which nothing of it is left

    def infer(self, square: Spec, *others: Spec) -> Spec:
        return square

    def body(self, square: Node, *others: Node) -> Node:
        return square.graph.full(square.shape, 0, square.dtype)

    def vjp(self, g: Node, out: Node, square: Node, speed: Node, at_tip: Node) -> Gradients:
        rise = Slope(1)(g)
        is_smooth = abs(g) <= abs(rise) * (_ROUNDING * float(np.finfo(g.dtype).eps))
        limit = where(is_smooth, where(speed > 0, rise / (speed * 2), 0), math.nan)
        return StopGradient()(where(at_tip, limit, 0)), None, None

    def jvp(self, tangents: Gradients, *inputs: Node) -> tuple[Step, Gradients]:
        return (self.body(*inputs) if self.passes == 1 else Across(self.passes - 1)(*inputs),), [None]


def sided_norm(sides: Sides, x: Node, axes: tuple[int, ...], norm: Callable[[Node], Node], unit: Op) -> Node:
    """`norm` keeps the axes, and `unit` divides by it. A norm that stays zero is a constant."""

    def dot(a: Node, b: Node) -> Node:
        return (a.conj() * b).real.reduce("sum", *axes, keepdims=True)

    is_zero = norm(x).equals(0)
    heading = StopGradient()(unit(sides.at(is_zero, x)))
    at_tip = dot(heading, heading) > 0
    offset = where(at_tip, x, 0)
    length = dot(heading, offset)
    across = offset - heading * length
    tip = _tip(sides, length, dot(across, across), Slope(1)(length), at_tip)
    return where(is_zero, tip, norm(where(is_zero, 1, x)))


def sided_sqrt(sides: Sides, op: Op, square: Node, *exponent: Node) -> Node:
    """At the tip the square is (speed·t)², and its slope, as a function of the inputs, is 2·speed·ℓ."""
    first, second = slopes(square, 2)
    at_tip = square.equals(0) & first.equals(0) & (second > 0)
    speed = StopGradient()(apply("sqrt", where(at_tip, second * 0.5, 1)))
    # `Steered` needs an argument that moves, which a `Slope` does not until it has been filled in.
    length = Steered(sides.orders)(where(at_tip, Slope(1)(square) / (speed * 2), square), speed)
    length = where(at_tip, length, 0)
    tip = _tip(sides, length, where(at_tip, square, 0) - length * length, speed, at_tip)
    return where(at_tip, tip, steered_root(sides, op, where(at_tip, 1, square), *exponent))


def steered_root(sides: Sides, op: Op, x: Node, *exponent: Node) -> Node:
    """A root of zero has no finite slope, but it leaves zero the way that its argument does."""
    root = op(x, *exponent)
    return Steered(sides.orders)(root, Slope(1)(where(x.equals(0), x, root)))


def _tip(sides: Sides, length: Node, square_across: Node, speed: Node, at_tip: Node) -> Node:
    if sides.rounds_cones:
        return length + Across(sides.orders + 1)(square_across, StopGradient()(speed), at_tip)
    # At zero, `abs` has a first derivative of 0, and NaN for the second.
    return length + where(at_tip, abs(where(at_tip, length, 1)), 0)
