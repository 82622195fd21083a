"""V f(w) Vᴴ and U f(s) Vᴴ as ops, which have derivatives at repeated values although their factors have none.

The derivative has the divided differences of f, which tend to its slope where two values meet. See Higham,
"Functions of Matrices", section 3.2.
"""

from dataclasses import field
from typing import NamedTuple

from gradwire_graph.autodiff import or_zeros
from gradwire_graph.graph import Gradients, Node, Stackwise, Step, apply, where
from gradwire_graph.ops import factorisations, spectra
from gradwire_graph.ops.decompositions import Eigh, Svd
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.shape_ops import Diagonal
from gradwire_graph.ops.sources import diagonals
from gradwire_graph.ops.spectra import Undefined, as_column, as_row, per_unit, unit_of
from gradwire_proto.dtypes import INT32
from gradwire_proto.spec import Spec


class Points(NamedTuple):
    """Values, with the function and its slope at each. The values and the slope are in the same unit."""

    x: Node
    y: Node
    slope: Node


class HermitianFunction(Stackwise):
    """(a, f(w), f′(w)·unit): V diag(f(w)) Vᴴ. Changes in the values reach the result through f(w), not a."""

    name, arity, public = "hermitian_function", 3, False
    decomposition: Eigh = field(default_factory=Eigh)  # the one that the rest of the graph has

    def infer(self, a: Spec, y: Spec, slope: Spec) -> Spec:
        return Spec(a.shape, y.dtype)

    def body(self, a: Node, y: Node, slope: Node) -> Node:
        v = self.decomposition.results(a)[1].astype(y.dtype)
        return (v * as_row(y)) @ v.mH

    def vjp(self, g: Node, out: Node, a: Node, y: Node, slope: Node) -> Gradients:
        w, v = self.decomposition.results(a)
        v, points = v.astype(g.dtype), Points(w / unit_of(w), y, slope)
        inner, off_diagonal = v.mH @ g @ v, ~diagonals(a, 0, 0)
        ratios, jumps = _divided_differences(points, points)
        gradient = v @ per_unit(where(off_diagonal, inner * ratios.conj(), 0), w) @ v.mH
        gradient = spectra.checked((gradient + gradient.mH) * 0.5, [(factorisations.BASIS, jumps & off_diagonal)])
        return gradient, Diagonal()(inner), None


class SingularFunction(Stackwise):
    """(a, f(s), f′(s)·unit): U diag(f(s)) Vᴴ, for a real f."""

    name, arity, public = "singular_function", 3, False
    complete: bool  # which of the two decompositions the rest of the graph has

    @property
    def decomposition(self) -> Svd:
        return Svd(self.complete)

    def infer(self, a: Spec, y: Spec, slope: Spec) -> Spec:
        return a

    def body(self, a: Node, y: Node, slope: Node) -> Node:
        u, _, vh = thin(self.decomposition, a)
        return (u * as_row(y)) @ vh

    def vjp(self, g: Node, out: Node, a: Node, y: Node, slope: Node) -> Gradients:
        """It is the Hermitian rule for the odd extension of f, at the values s, −s and, unless a is square, 0."""
        (u, s, vh), (m, n) = thin(self.decomposition, a), a.shape[-2:]
        inner, points = u.mH @ g @ vh.mH, Points(s / unit_of(s), y, slope)
        off_diagonal, turning = ~diagonals(inner, 0, 0), spectra.skew(inner)
        (near, jumps), (across, jumps_across) = (
            _divided_differences(points, x) for x in (points, Points(-points.x, -y, slope))
        )
        faults = [jumps & off_diagonal, jumps_across if a.is_complex else jumps_across & off_diagonal]
        gradient = u @ (where(off_diagonal, (inner - turning) * near, 0) + turning * across) @ vh
        if m != n:
            ratios, at_zero = (as_row(Diagonal()(x)) for x in (across, jumps_across))
            outside = ((g @ vh.mH - u @ inner) * ratios) @ vh if m > n else (u * ratios) @ (u.mH @ g - inner @ vh)
            gradient, faults = gradient + outside, [*faults, at_zero]
        return (
            spectra.checked(per_unit(gradient, s), [(factorisations.BASIS, each) for each in faults]),
            Diagonal()(inner).real,
            None,
        )


def thin(decomposition: Svd, a: Node) -> Step:
    u, s, vh = decomposition.results(a)
    return u.part(-1, 0, s.shape[-1]), s, vh.part(-2, 0, s.shape[-1])


def _divided_differences(rows: Points, columns: Points) -> tuple[Node, Node]:
    """(f(a) − f(b)) / (a − b) for every pair, and whether f jumps between two values that are equal within rounding."""
    a, b = Points(*map(as_column, rows)), Points(*map(as_row, columns))
    eps, gap, rise, slope = spectra.epsilon(a.x), a.x - b.x, a.y - b.y, (a.slope + b.slope) * 0.5
    largest_x, largest_y = (abs(each).reduce("max", -1, keepdims=True) for each in b[:2])
    # Close together the quotient loses its digits. The mean slope stands in wherever it explains the rise.
    rounding = (largest_y + abs(slope) * apply("maximum", abs(a.x), abs(b.x))) * (8 * eps)
    is_smooth = (abs(gap) <= largest_x * eps ** (1 / 3)) & (abs(rise - slope * gap) <= rounding)
    are_equal = abs(gap) <= largest_x * (4 * eps * rows.x.shape[-1] ** 0.5)
    quotient = spectra.over(rise, gap, unless=is_smooth | are_equal)
    return where(is_smooth, slope, quotient), are_equal & ~is_smooth


class Unpaired(Stackwise):
    """(y, weights, whether each value repeats): y, which has been made from weights other than the values.

    Such weights are fine as constants. If they vary they may follow the values in a way that the graph does not show.
    """

    name, arity, public = "unpaired", 3, False

    def infer(self, y: Spec, weights: Spec, repeated: Spec) -> Spec:
        return y

    def body(self, y: Node, weights: Node, repeated: Node) -> Node:
        return y

    def vjp(self, g: Node, out: Node, y: Node, weights: Node, repeated: Node) -> Gradients:
        codes = repeated.reduce("max", *range(len(repeated.shape))).astype(INT32) * factorisations.MIXED
        return g, Checked("repeated")(weights.graph.full(weights.shape, 0, weights.dtype), codes), None

    def jvp(self, tangents: Gradients, y: Node, weights: Node, repeated: Node) -> tuple[Step, Gradients]:
        tangent = or_zeros(tangents[0], y)
        return self.results(y, weights, repeated), [Undefined()(tangent, repeated) if tangents[1] else tangent]
