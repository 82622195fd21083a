"""The ops that have a kink or a jump: where each is at a tie, and what it is on the side that the path leads to.

Away from its ties each sided spelling is the op itself. So it is at a tie that the path does not break.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gradwire_graph.graph import Node, Op, apply, kept_shape, where
from gradwire_graph.ops.discrete import Signbit
from gradwire_graph.ops.elementwise import Phase
from gradwire_graph.ops.indexing import Gather
from gradwire_graph.ops.reductions import Extreme, FrobeniusNorm, Normalise
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.ops.sources import value_of
from gradwire_graph.ties.cones import sided_norm, sided_sqrt, steered_root
from gradwire_graph.ties.path import Sides, drift, slopes

# Only these hide a first derivative, as in sign(x)·log1p(|x|) at 0.
SIGNS = "sign", "copysign"
# So do these beside an `abs` of the same value, as in where(x >= 0, 1, e) / (1 + e) with e = exp(−|x|).
TESTS_OF_SIGN = "less", "less_equal", "greater", "greater_equal", "signbit"


class Kink(NamedTuple):
    ties: Callable[..., Node]  # from the op and its inputs, a mask of any shape
    sided: Callable[..., Node]  # from the `Sides`, the op and its inputs
    jumps: bool = False  # whether its value may differ between the sides


def kink_of(out: Node) -> Kink | None:
    """The kink of the step that gives this node, if it has one."""
    if not all(x.spec.size for x in out.inputs):
        return None
    if out.op.name == "power" and (exponent := value_of(out.inputs[1])) is not None:
        return _KINKS["sqrt"] if exponent == 0.5 else None
    return _KINKS.get(out.op.name)


def finds_extreme(out: Node) -> bool:
    """Whether it is like `x == max(x)`. That always has a tie, which matters only if the extreme has one too."""
    is_comparison = kink_of(out) is _COMPARISON
    return is_comparison and (_is_extreme_of(*out.inputs) or _is_extreme_of(*reversed(out.inputs)))


def _is_extreme_of(extreme: Node, x: Node) -> bool:
    while isinstance(extreme.op, Move) and len(extreme.inputs) == 1:
        extreme = extreme.inputs[0]
    return isinstance(extreme.op, Extreme) and extreme.inputs[0] is x


def _are_equal(op: Op, a: Node, b: Node) -> Node:
    return a.equals(b) & apply("isfinite", b)


def _is_zero(op: Op, x: Node, *others: Node) -> Node:
    return x.equals(0)


def _gives_zero(op: Op, *inputs: Node) -> Node:
    return op(*inputs).equals(0)


def _comparison(sides: Sides, op: Op, a: Node, b: Node) -> Node:
    gap = sides.at(_are_equal(op, a, b), a - b)
    return where(gap.equals(0), op(a, b), apply(op.name, gap, 0))


def _maximum_or_minimum(sides: Sides, op: Op, a: Node, b: Node) -> Node:
    lead = sides.at(_are_equal(op, a, b), a - b if op.name == "maximum" else b - a)
    return where(lead > 0, a, where(lead < 0, b, op(a, b)))


def _sign(sides: Sides, op: Op, x: Node) -> Node:
    return op(where(x.equals(0), drift(x, sides.orders), x))


def _signbit(sides: Sides, op: Op, x: Node) -> Node:
    way = sides.at(x.equals(0), x)
    return op(where(way.equals(0), x, way))


def _copysign(sides: Sides, op: Op, x: Node, y: Node) -> Node:
    size = _absolute(sides, op, x)
    return where(_signbit(sides, Signbit(), y), -size, size)


def _floor(sides: Sides, op: Op, x: Node) -> Node:
    return where(sides.at(_are_equal(op, op(x), x), x) < 0, op(x) - 1, op(x))


def _divides(op: Op, a: Node, b: Node) -> Node:
    return apply("remainder", a, b).equals(0)


def _division(sides: Sides, op: Op, a: Node, b: Node) -> Node:
    """Just short of a multiple of b, the quotient is one less and the remainder is b more."""
    is_short = sides.at(_divides(op, a, b), apply("remainder", a, b)) * b < 0
    return where(is_short, op(a, b) + b if op.name == "remainder" else op(a, b) - 1, op(a, b))


def _absolute(sides: Sides, op: Op, x: Node) -> Node:
    if x.is_complex:
        return sided_norm(sides, x, (), abs, Phase())
    way = sides.at(x.equals(0), x)
    # Unlike `abs`, the maximum has a second derivative of 0 where x stays zero. Adding 0 turns −0 into 0.
    return where(way > 0, x, where(way < 0, -x, apply("maximum", x, -x))) + 0


def _hypot(sides: Sides, op: Op, a: Node, b: Node) -> Node:
    return _absolute(sides, op, apply("complex", a, b))


def _frobenius_norm(sides: Sides, op: FrobeniusNorm, x: Node) -> Node:
    kept = kept_shape(x.shape, op.axes)
    if kept == x.shape:
        return _absolute(sides, op, x).reshape(op(x).shape)
    return sided_norm(sides, x, op.axes, lambda x: op(x).reshape(kept), Normalise(op.axes)).reshape(op(x).shape)


def _sqrt(sides: Sides, op: Op, x: Node, *exponent: Node) -> Node:
    return (steered_root if x.is_complex else sided_sqrt)(sides, op, x, *exponent)


def _power_norm_ties(op: Op, x: Node, order: Node) -> Node:
    return x.equals(0) & ((order < 2) | op(x, order).equals(0)).reshape((*order.shape, 1))


def _power_norm(sides: Sides, op: Op, x: Node, order: Node) -> Node:
    """Its own rule is flat at these ties, so `abs` makes the second derivative NaN where the path leaves them."""
    leaves = ~sides.at(_power_norm_ties(op, x, order), x).equals(0)
    along = where(op(x, order).equals(0).reshape((*order.shape, 1)), x, 0)
    return op(x, order) + where(leaves, along + abs(x), 0).reduce("sum", -1)


def _rivals(op: Extreme, x: Node) -> Node:
    """The elements that equal the extreme."""
    return _are_equal(op, x, x.reduce(op.name, *op.axes, keepdims=True))


def _count_of_rivals(op: Extreme, x: Node) -> Node:
    return _rivals(op, x).astype(x.dtype).reduce("sum", *op.axes, keepdims=True)


def _extreme(sides: Sides, op: Extreme, x: Node) -> Node:
    worst, leaders = -math.inf if op.name == "max" else math.inf, _rivals(op, x)
    for slope in slopes(x, sides.orders):
        rival_slopes = where(leaders, slope, worst)
        leaders &= rival_slopes.equals(rival_slopes.reduce(op.name, *op.axes, keepdims=True))
    beaten = _rivals(op, x) & ~leaders
    if sides.pairs_only:
        beaten &= _count_of_rivals(op, x).equals(2)
    return op(where(beaten, worst, x))


def _sort_ties(op: Op, x: Node) -> Node:
    ordered, length = Gather(len(x.shape) - 1)(x, op(x)), x.shape[-1]
    return _are_equal(op, ordered.part(-1, 1, length), ordered.part(-1, 0, length - 1))


def _argsort(sides: Sides, op: Op, x: Node) -> Node:
    """The sort is stable, so sorting by each key in turn leaves the earlier keys to decide the ties of the later."""
    if sides.pairs_only:
        return op(x)
    gather = Gather(len(x.shape) - 1)
    first, *later = *reversed(slopes(x, sides.orders)), x
    order = op(first)
    for key in later:
        order = gather(order, op(gather(key, order)))
    return order


_COMPARISON = Kink(_are_equal, _comparison, jumps=True)
_KINKS = {
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"], _COMPARISON),
    **dict.fromkeys(["maximum", "minimum"], Kink(_are_equal, _maximum_or_minimum)),
    **dict.fromkeys(["max", "min"], Kink(lambda op, x: _count_of_rivals(op, x) > 1, _extreme)),
    "sign": Kink(_is_zero, _sign, jumps=True),
    "signbit": Kink(_is_zero, _signbit, jumps=True),
    "copysign": Kink(lambda op, x, y: x.equals(0) | y.equals(0), _copysign, jumps=True),
    "floor": Kink(lambda op, x: _are_equal(op, op(x), x), _floor, jumps=True),
    **dict.fromkeys(["remainder", "floor_divide"], Kink(_divides, _division, jumps=True)),
    "argsort": Kink(_sort_ties, _argsort, jumps=True),
    "absolute": Kink(_is_zero, _absolute),
    "sqrt": Kink(_is_zero, _sqrt),
    "hypot": Kink(_gives_zero, _hypot),
    "frobenius_norm": Kink(_gives_zero, _frobenius_norm),
    "power_norm": Kink(_power_norm_ties, _power_norm),
}
