"""The pseudo-inverse, whose derivatives of every order need none of the singular vectors. So values may repeat.

It is the derivative of Golub and Pereyra, "The differentiation of pseudo-inverses and nonlinear least squares problems
whose variables separate", with one more term for values that the cutoff drops though they are not zero.
"""

import math

from gradwire_graph.checks import check_dtype, check_shape
from gradwire_graph.graph import Gradients, Node, Stackwise, Step, apply, where
from gradwire_graph.ops import factorisations, spectra
from gradwire_graph.ops.decompositions import Svd
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.spectra import as_column, as_row, per_unit
from gradwire_proto.dtypes import BOOL, INT32
from gradwire_proto.spec import Spec

_SVD = Svd(complete=False)


class PseudoInverse(Stackwise):
    """(a, a bool for each singular value): V diag(1 / s) Uᴴ, with only the values that are marked as kept."""

    name, arity = "pinv", 2

    def infer(self, a: Spec, kept: Spec) -> Spec:
        check_dtype("kept", kept, (BOOL,))
        check_shape("kept", kept, _SVD.infer(a)[1].shape, f"one for each singular value of a, of shape {a.shape}")
        return Spec((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype)

    def flops(self, *inputs: Spec) -> int:
        return _SVD.flops(inputs[0])

    def body(self, a: Node, kept: Node) -> Node:
        u, s, vh = _SVD.results(a)
        return (vh.mH * as_row(_reciprocals(s, kept))) @ u.mH

    def vjp(self, g: Node, out: Node, a: Node, kept: Node) -> Gradients:
        return PseudoInverseChange()(a, kept, g.mH), None

    def jvp(self, tangents: tuple[Node, None], a: Node, kept: Node) -> tuple[Step, Gradients]:
        return self.results(a, kept), [PseudoInverseChange()(a, kept, tangents[0]).mH]


class PseudoInverseChange(Stackwise):
    """(a, kept, E): the adjoint of the pseudo-inverse's derivative along E. As a map of E, it is its own transpose."""

    name, arity, public = "pinv_change", 3, False

    def infer(self, a: Spec, kept: Spec, e: Spec) -> Spec:
        return e

    def body(self, a: Node, kept: Node, e: Node) -> Node:
        """In the singular vectors' basis, where it loses the fewest digits."""
        (u, s, vh), (m, n) = _SVD.results(a), a.shape[-2:]
        inner, f = u.mH @ e @ vh.mH, _reciprocals(s, kept)
        larger = apply("maximum", as_column(f), as_row(f))
        across = (inner + _coupling(inner, s, kept)) * larger * larger
        change = u @ where(_straddles(kept), across, -(inner.mH * as_column(f) * as_row(f))) @ vh
        if m > n:
            change += ((e @ vh.mH - u @ inner) * as_row(f) * as_row(f)) @ vh
        elif m < n:
            change += u @ ((u.mH @ e - inner @ vh) * as_column(f) * as_column(f))
        return _checked(change, s, kept)

    def smooth_body(self, a: Node, kept: Node, e: Node) -> Node:
        """The same, from the pseudo-inverse P itself. A P and P A project on the vectors that are kept."""
        u, s, vh = map(StopGradient(), _SVD.results(a))
        # Products such as P Pᴴ stay in range if the largest value is about 1.
        p, a, e = PseudoInverse()(a, kept) * as_row(spectra.unit_of(s)), per_unit(a, s), per_unit(e, s)
        z = Uncouple()(a - _product(a, p, a), p, e, u, s, vh, kept)
        left, right = _product(z, p, p.mH), _product(p.mH, p, z)
        change = (left - _product(a, p, left)) + (right - _product(right, p, a)) - _product(p.mH, e.mH, p.mH)
        return _checked(per_unit(change, s), s, kept)


class Uncouple(Stackwise):
    """(R, P, E, U, s, Vᴴ, kept): the Z with Z − R Zᴴ Pᴴ − Pᴴ Zᴴ R = E. Only R, P and E have gradients.

    P is the pseudo-inverse of U diag(s) Vᴴ, and R the part of that matrix which it drops. As the matrix moves along E,
    its kept vectors turn as they would along Z if R were zero.
    """

    name, arity, public = "uncouple", 7, False

    def infer(self, r: Spec, p: Spec, e: Spec, *decomposition: Spec) -> Spec:
        return e

    def body(self, r: Node, p: Node, e: Node, u: Node, s: Node, vh: Node, kept: Node) -> Node:
        return e + u @ _coupling(u.mH @ e @ vh.mH, s, kept) @ vh

    def vjp(self, g: Node, out: Node, r: Node, p: Node, e: Node, *decomposition: Node) -> Gradients:
        de = self(r, p, g, *decomposition)
        dr = _product(de, p, out) + _product(out, p, de)
        dp = _product(de.mH, r, out.mH) + _product(out.mH, r, de.mH)
        return dr, dp, de, None, None, None, None


class Residuals(Stackwise):
    """(those of a least-squares fit, whether its matrix has full rank): the residuals. NumPy has none at low rank."""

    name, arity = "residuals", 2

    def infer(self, residuals: Spec, is_full: Spec) -> Spec:
        check_dtype("the residuals", residuals)
        check_dtype("the flag", is_full, (BOOL,))
        check_shape("the flag", is_full, residuals.shape[: len(is_full.shape)], "as the residuals' shape starts")
        return residuals

    def body(self, residuals: Node, is_full: Node) -> Node:
        return Checked("low rank")(residuals, (~is_full).astype(INT32))


def _reciprocals(s: Node, kept: Node) -> Node:
    return where(kept, 1 / where(kept, s, 1), 0)


def _straddles(kept: Node) -> Node:
    """For each pair of values, whether one is kept and the other dropped."""
    return apply("not_equal", as_column(kept), as_row(kept))


def _coupling(inner: Node, s: Node, kept: Node) -> Node:
    """Z − E of `Uncouple`, in the basis of the singular vectors."""
    smaller, larger = (apply(name, as_column(s), as_row(s)) for name in ("minimum", "maximum"))
    ratio = spectra.over(smaller, larger, unless=~_straddles(kept))
    return (inner * ratio + inner.mH) * (ratio / ((1 - ratio) * (ratio + 1)))


def _checked(change: Node, s: Node, kept: Node) -> Node:
    """A cutoff between two equal values leaves it to chance which of their vectors are kept."""
    smaller, larger = (apply(name, as_column(s), as_row(s)) for name in ("minimum", "maximum"))
    are_equal = larger - smaller <= larger * (4 * spectra.epsilon(s) * math.sqrt(s.shape[-1]))
    return spectra.checked(change, [(factorisations.BASIS, _straddles(kept) & are_equal)])


def _product(a: Node, b: Node, c: Node) -> Node:
    """In the order that makes no large square matrix."""
    return (a @ b) @ c if a.shape[-2] * b.shape[-1] <= b.shape[-2] * c.shape[-1] else a @ (b @ c)
