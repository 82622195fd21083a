"""Powers other than those of `np.power` on floats: of integers, the cube root, and the norm of any order."""

import math

from gradwire_graph.checks import broadcast_shapes, check_dtype, check_one_dtype, check_shape
from gradwire_graph.graph import Gradients, Node, Op, Stackwise, apply, where
from gradwire_graph.ops.elementwise import Elementwise, StopGradient, is_normal
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.reductions import check_not_empty, sorted_axes
from gradwire_graph.ops.special import NoDerivative
from gradwire_proto.dtypes import EXACT, INT32, REAL
from gradwire_proto.spec import Spec


class IntegerPower(Op):
    """By squaring, so it wraps around as NumPy's does. The call fails at a negative exponent."""

    name, arity = "integer_power", 2
    batch = Elementwise.batch

    def infer(self, x: Spec, exponent: Spec) -> Spec:
        check_dtype("an argument", x, EXACT[1:])
        return Spec(broadcast_shapes(x.shape, exponent.shape), check_one_dtype(x, exponent))

    def body(self, x: Node, exponent: Node) -> Node:
        is_negative = (exponent < 0).reduce("max", *range(len(exponent.shape)))
        exponent, result = Checked("power")(exponent, is_negative.astype(INT32)), x.graph.constant(1, x.dtype)
        for _ in range(8 * x.dtype.itemsize):
            result = where(apply("bitwise_and", exponent, 1).equals(1), result * x, result)
            x, exponent = x * x, apply("right_shift", exponent, 1)
        return result


class Cbrt(Elementwise):
    name, takes = "cbrt", REAL

    def body(self, x: Node) -> Node:
        """A third is not a float, so one step of Newton's method mends the power's last digits."""
        root = apply("copysign", apply("power", abs(x), 1 / 3), x)
        return where(is_normal(root), root - (root - x / (root * root)) / 3, root)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g / (out * out * 3)]


class PowerNorm(Stackwise):
    """(x, p): (Σ xᵖ)^(1/p) along the last axis, with a p for each row. No x is negative, and one that is 0 gets 0."""

    name, arity = "power_norm", 2

    def infer(self, x: Spec, order: Spec) -> Spec:
        check_dtype("x", x, REAL)
        check_not_empty("the norm", x.shape, sorted_axes(x.shape, (-1,)))
        check_shape("the order", order, x.shape[:-1], "one for each row of x")
        return Spec(order.shape, check_one_dtype(x, order))

    def body(self, x: Node, order: Node) -> Node:
        p, unit, total = self._in_units(x, order)
        return (apply("power", total, 1 / p) * unit).reshape(order.shape)

    def vjp(self, g: Node, out: Node, x: Node, order: Node) -> Gradients:
        p, unit, total = self._in_units(x, order)
        flat = x.equals(0) & (p < 2) | out.reshape(p.shape).equals(0)
        x, total = where(flat, unit, x), where(is_normal(total), total, 1)
        # A ratio may be out of range when its power is not. That of the roots is in range.
        by_roots = ~is_normal(x / unit) & ~x.equals(0)
        ratio = where(by_roots, apply("sqrt", where(by_roots, x, 1)) / apply("sqrt", unit), x / unit)
        slope = apply("power", ratio, where(by_roots, p + p - 2, p - 1)) * apply("power", total, 1 / p - 1)
        return g.reshape(p.shape) * where(flat, 0, slope), g * NoDerivative("a norm by its order")(order)

    @staticmethod
    def _in_units(x: Node, order: Node) -> tuple[Node, Node, Node]:
        """The order, the element that counts for most, and the sum of powers in units of that, which stays in range."""
        p = order.reshape((*order.shape, 1))
        unit = StopGradient()(where(p > 0, *[x.reduce(kind, -1, keepdims=True) for kind in ("max", "min")]))
        unit = where((unit > 0) & (unit < math.inf), unit, 1)
        powers = apply("power", where(x.equals(0), 1, x / unit), p)
        at_zero = where(p > 0, 0, x.graph.constant(math.inf, x.dtype))
        return p, unit, where(x.equals(0), at_zero, powers).reduce("sum", -1, keepdims=True)
