"""Ops that leave values as they are, and keep NaN and inf out of derivatives that are zero by construction."""

import enum

from gradwire_graph.checks import Shape
from gradwire_graph.graph import OPS, Gradients, Node, Stackwise, Step, apply, where
from gradwire_graph.guards.blame import blamed
from gradwire_proto.dtypes import FLOAT32
from gradwire_proto.spec import Spec


class Guards(enum.IntEnum):
    """As on the wire, which does not have the last."""

    OFF = 0  # a server starts like this, and goes on to the others if a derivative is not finite
    ON = 1
    STRICT = 2  # and the call fails at the step where a derivative stops being finite
    SIDES = 3  # no guards, but ties are decided, as they are with guards


class Guard(Stackwise):
    """(x, a mask of its shape): x. Outside the mask, a cotangent or tangent that is not finite becomes zero.

    A finite one there is zero already, or is multiplied by zero. It is left alone, to keep its own derivatives.
    """

    name, arity, public = "guard", 2, False
    dims: Shape  # those of x before any vmap
    strict: bool

    def infer(self, x: Spec, live: Spec) -> Spec:
        return x

    def body(self, x: Node, live: Node) -> Node:
        return x

    def vjp(self, g: Node, out: Node, x: Node, live: Node) -> Gradients:
        return self._cleaned(g, live), None

    def jvp(self, tangents: tuple[Node, None], x: Node, live: Node) -> tuple[Step, Gradients]:
        return self.results(x, live), [self._cleaned(tangents[0], live)]

    def _cleaned(self, change: Node, live: Node) -> Node:
        finite = apply("isfinite", change)
        cleaned = where(live | finite, change, 0)
        return blamed(cleaned, live & ~finite, self.dims) if self.strict else cleaned


class GuardedProduct(Stackwise):
    """(a, b, and the masks of what varies in each, and of what is used in the product): a @ b."""

    name, arity, public = "guarded_product", 5, False

    def infer(self, a: Spec, b: Spec, a_varies: Spec, b_varies: Spec, used: Spec) -> Spec:
        return Spec(used.shape, a.dtype)

    def body(self, a: Node, b: Node, *masks: Node) -> Node:
        return a @ b

    def vjp(self, g: Node, out: Node, a: Node, b: Node, a_varies: Node, b_varies: Node, used: Node) -> Gradients:
        da = _product(g, used, b.mH, may_be_nonzero(b, b_varies).mT)
        return da, _product(a.mH, may_be_nonzero(a, a_varies).mT, g, used), None, None, None

    def jvp(self, tangents: Gradients, a: Node, b: Node, *masks: Node) -> tuple[Step, Gradients]:
        (da, db, *_), (a_varies, b_varies, _) = tangents, masks
        terms = [_product(da, a_varies, b, may_be_nonzero(b, b_varies))] if da else []
        terms += [_product(a, may_be_nonzero(a, a_varies), db, b_varies)] if db else []
        return self.results(a, b, *masks), [sum(terms[1:], terms[0])]


class GuardedQuotient(Stackwise):
    """a / b, for arrays of one shape. It spends a second division on a derivative by b that overflows less."""

    name, arity, public = "guarded_quotient", 2, False

    def infer(self, a: Spec, b: Spec) -> Spec:
        return a

    def body(self, a: Node, b: Node) -> Node:
        return a / b

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        da, usual = OPS["divide"].vjp(g, out, a, b)
        assert usual
        return da, where((abs(out) < 1) & (abs(b) < 1), -(g * (out / b).conj()), usual)


def may_be_nonzero(x: Node, varies: Node) -> Node:
    return varies | ~x.equals(0)


def bool_matmul(a: Node, b: Node) -> Node:
    return a.astype(FLOAT32) @ b.astype(FLOAT32) > 0


def _product(x: Node, x_counts: Node, y: Node, y_counts: Node) -> Node:
    """x @ y, in which a term is zero unless both of its factors count."""
    x_finite, y_finite = apply("isfinite", x), apply("isfinite", y)
    spoiled = bool_matmul(x_counts & ~x_finite, y_counts) | bool_matmul(x_counts, y_counts & ~y_finite)
    return where(spoiled, x @ y, where(x_finite, x, 0) @ where(y_finite, y, 0))
