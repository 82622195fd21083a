"""The calculus of eigenvalues and singular values that may repeat.

Values that are equal within rounding form a cluster. Its vectors are only some basis of a subspace, and the usual
formulas divide by zero there. Those terms are truly zero if the loss uses only the values, or only the subspace. Any
other loss is a fault here, unless the compiler has recognised it as a function of the matrix.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradwire_graph.graph import Gradients, Node, Stackwise, apply, where
from gradwire_graph.ops import factorisations
from gradwire_graph.ops.elementwise import Exponent, Ldexp, partwise
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.indexing import Scatter
from gradwire_graph.ops.shape_ops import Diagonal, DiagonalMatrix, Embed, Move
from gradwire_graph.ops.sources import diagonals
from gradwire_proto.dtypes import BOOL, INT32
from gradwire_proto.spec import Spec

# How far into a graph a cotangent is followed, to see which of its elements can be other than zero.
_DEPTH = 6


class Uses(NamedTuple):
    """For each value, whether the loss uses it, and whether it uses its vectors."""

    values: Node
    vectors: Node


def eigh_gradient(w: Node, v: Node, w_grad: Node | None, v_grad: Node | None, uses: Uses | None) -> Node:
    """V (diag(dw) + F ∘ skew(Vᴴ dV)) Vᴴ, where F[i, j] = 1 / (w[j] − w[i])."""
    if v_grad is None:
        return (v * as_row(w_grad or w * 0)) @ v.mH
    turning, cluster = skew(v.mH @ v_grad), clusters(w)
    inner = over(turning, as_row(w) - as_column(w), unless=cluster)
    if w_grad:
        inner += DiagonalMatrix()(w_grad)
    faults = _turning_faults(_is_significant(turning, v_grad), cluster, uses)
    return checked(v @ inner @ v.mH, faults)


def svd_gradient(u: Node, s: Node, v: Node, cotangents: Gradients, uses: Uses | None) -> Node:
    """For A = U diag(s) Vᴴ, where U or V may have more columns than there are values."""
    u_grad, s_grad, v_grad = cotangents
    if u.shape[-2] < v.shape[-2]:
        return svd_gradient(v, s, u, cotangents[::-1], uses).mH
    (m, width), k = u.shape[-2:], s.shape[-1]
    if not (u_grad or v_grad):
        return (u.part(-1, 0, k) * as_row(s_grad or s * 0)) @ v.mH
    given = [each for each in (u_grad, v_grad) if each]
    faults = []
    if u_grad and width > k:
        extra, extra_grad = u.part(-1, k, width), u_grad.part(-1, k, width)
        faults.append((factorisations.BASIS, _is_significant(skew(extra.mH @ extra_grad), *given)))
        u_grad = u_grad.part(-1, 0, k) - extra @ (extra_grad.mH @ u.part(-1, 0, k))
    u, zeros = u.part(-1, 0, k), u.graph.full(v.shape, 0, u.dtype)
    left, right = skew(u.mH @ u_grad) if u_grad else zeros, skew(v.mH @ v_grad) if v_grad else zeros
    cluster, vanishes = clusters(s), s <= tolerance(s)
    both_vanish = as_row(vanishes) & as_column(vanishes)
    inner = over(left + right, as_row(s) - as_column(s), unless=cluster)
    inner += over(left - right, as_row(s) + as_column(s), unless=both_vanish)
    if s_grad:
        inner += DiagonalMatrix()(s_grad)
    faults += _turning_faults(_is_significant(left + right, *given), cluster, uses)
    faults.append((factorisations.BASIS, _is_significant(left - right, *given) & both_vanish))
    if uses and (m > k or u.is_complex):
        faults.append((factorisations.MIXED, as_row(vanishes & uses.values & uses.vectors)))
    gradient = u @ inner
    if u_grad and m > k:
        outside = u_grad - u @ (u.mH @ u_grad)
        faults.append((factorisations.BASIS, _is_significant(outside, *given) & as_row(vanishes)))
        gradient += over(outside, as_row(s), unless=as_row(vanishes))
    return checked(gradient @ v.mH, faults)


def clusters(values: Node) -> Node:
    """For each pair of values, whether they are equal within rounding."""
    return abs(as_row(values) - as_column(values)) <= as_row(tolerance(values))


def is_repeated(values: Node) -> Node:
    cluster = clusters(values)
    return (cluster & ~diagonals(cluster, 0, 0)).reduce("max", -1)


def tolerance(values: Node) -> Node:
    """Across a smaller gap than this, a derivative would keep less than a quarter of its digits."""
    eps = epsilon(values)
    return abs(values).reduce("max", -1, keepdims=True) * max(eps**0.75, 4 * eps * math.sqrt(values.shape[-1]))


def rounding(values: Node) -> Node:
    """The error that a decomposition may leave in each of its values."""
    return abs(values).reduce("max", -1, keepdims=True) * (4 * epsilon(values) * math.sqrt(values.shape[-1]))


def unit_of(values: Node) -> Node:
    """A power of two near the largest. The slope of 1 / s may be out of range, but not its slope per unit."""
    power = Exponent()(abs(values).reduce("max", -1, keepdims=True)) - 1
    return Ldexp()(values.graph.constant(1, values.dtype), power)


def per_unit(matrices: Node, values: Node) -> Node:
    return partwise(lambda part: part / as_row(unit_of(values)), matrices)


def epsilon(x: Node) -> float:
    return float(np.finfo(x.dtype).eps)


def structural_uses(values_grad: Node | None, *vectors_grads: Node | None) -> Uses | None:
    """From how the cotangents were made. Their numbers would not do, since one may be zero only by chance."""
    columns = [_support(each, _DEPTH).reduce("max", -2) for each in vectors_grads if each]
    if not (values_grad and columns):
        return None
    return Uses(_support(values_grad, _DEPTH), any_of(each.part(-1, 0, values_grad.shape[-1]) for each in columns))


def numerical_uses(values_grad: Node | None, *vectors_grads: Node | None) -> Uses | None:
    """With only numbers to go by, a cotangent of either kind counts as a use of both."""
    columns = [(~each.equals(0)).reduce("max", -2) for each in vectors_grads if each]
    if not (values_grad and columns):
        return None
    used = any_of([~values_grad.equals(0), *[each.part(-1, 0, values_grad.shape[-1]) for each in columns]])
    return Uses(used, used)


class Undefined(Stackwise):
    """(x, a mask of its shape): x, but the call fails if the mask has any true. The compiler moves slices inside it."""

    name, arity, public = "undefined", 2, False

    def infer(self, x: Spec, mask: Spec) -> Spec:
        return x

    def body(self, x: Node, mask: Node) -> Node:
        found = mask.reduce("max", *range(len(mask.shape))).astype(INT32)
        return Checked("repeated")(x, found * factorisations.TANGENT)

    def vjp(self, g: Node, out: Node, x: Node, mask: Node) -> Gradients:
        return self(g, mask), None


def undefined_in_columns(tangent: Node | None, columns: Node) -> Node | None:
    """Forward mode cannot see how a vector will be used, so one of a cluster has no tangent."""
    return tangent and Undefined()(tangent, as_row(columns).broadcast_to(tangent.shape))


def checked(gradient: Node, faults: Iterable[tuple[int, Node]]) -> Node:
    """Each fault is a code, and a matrix of bools that are true where it arises."""
    codes = gradient.graph.full(gradient.shape[:-2], 0, INT32)
    for code, found in faults:
        codes = where(found.reduce("max", -2, -1), code, codes)
    return Checked("repeated")(gradient, codes)


def over(x: Node, divisor: Node, *, unless: Node) -> Node:
    """x over a real divisor, and zero where that must not be used."""
    safe = where(unless, 1, divisor)
    return where(unless, 0, partwise(lambda part: part / safe, x))


def skew(x: Node) -> Node:
    return partwise(lambda part: part * 0.5, x - x.mH)


def as_row(values: Node) -> Node:
    return values.reshape((*values.shape[:-1], 1, values.shape[-1]))


def as_column(values: Node) -> Node:
    return values.reshape((*values.shape, 1))


def any_of(masks: Iterable[Node]) -> Node:
    return functools.reduce(operator.or_, masks)


def _turning_faults(turns: Node, cluster: Node, uses: Uses | None) -> list[tuple[int, Node]]:
    """`turns` says whether the loss changes when one vector is turned towards another, or has its phase turned."""
    others = cluster & ~diagonals(cluster, 0, 0)
    faults = [(factorisations.BASIS, turns & others), (factorisations.PHASE, as_row(Diagonal()(turns)))]
    if uses:
        values, vectors = (as_row(each) | as_column(each) for each in uses)
        faults.append((factorisations.MIXED, others & values & vectors))
    return faults


def _is_significant(x: Node, *cotangents: Node) -> Node:
    """Whether each element is more than the rounding that these cotangents could leave."""
    sizes = [abs(each).reduce("max", -2, -1, keepdims=True) for each in cotangents]
    return abs(x) > functools.reduce(functools.partial(apply, "maximum"), sizes) * math.sqrt(epsilon(x))


def _support(x: Node, depth: int) -> Node:
    """Whether each element can be other than zero. The stand-in that forward mode gives a rule counts as zero."""
    op, everywhere = x.op, x.graph.full(x.shape, x.op.name != "unknown", BOOL)
    if not depth:
        return everywhere
    if op.name in ("add", "conjugate", "negative", "cast", "real"):
        return any_of(_support(each, depth - 1) for each in x.inputs).broadcast_to(x.shape)
    if isinstance(op, Scatter):
        return op(_support(x.inputs[0], depth - 1).astype(INT32), x.inputs[1]) > 0
    if isinstance(op, Move) and (len(x.inputs) == 1 or isinstance(op, Embed)):
        return op(*[_support(each, depth - 1 if len(x.inputs) == 1 else 0) for each in x.inputs])
    return everywhere
