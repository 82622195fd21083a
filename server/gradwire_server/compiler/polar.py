"""U Vᴴ as an op, whose derivatives of every order need none of U or V. So singular values may repeat.

With A = Q P, where Q = U Vᴴ and P is Hermitian, dQ = Q Ω + (I − Q Qᴴ) dA P⁻¹, and P Ω + Ω P = Qᴴ dA − dAᴴ Q.
"""

from gradwire_graph.graph import Gradients, Node, Stackwise
from gradwire_graph.ops import factorisations, spectra
from gradwire_graph.ops.decompositions import Svd
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.ops.sources import diagonals
from gradwire_graph.ops.spectra import as_column, as_row
from gradwire_proto.spec import Spec
from gradwire_server.compiler.spectral_ops import thin


class PolarFactor(Stackwise):
    name, public = "polar_factor", False
    decomposition: Svd  # the one that the rest of the graph has

    def infer(self, a: Spec) -> Spec:
        return a

    def body(self, a: Node) -> Node:
        u, _, vh = thin(self.decomposition, a)
        return u @ vh

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        u, s, vh = map(StopGradient(), thin(self.decomposition, a))
        m, n = a.shape[-2:]
        gradient = _of_tall(g, out, a, s, vh.mH) if m >= n else _of_tall(g.mH, out.mH, a.mH, s, u).mH
        jumps = _both_vanish(s)
        if m == n and not a.is_complex:  # one value may vanish, since its vectors can only flip
            jumps &= ~diagonals(jumps, 0, 0)
        return [spectra.checked(gradient, [(factorisations.BASIS, jumps)])]


class Lyapunov(Stackwise):
    """(P, C, w, V): the X with P X + X P = C, for the Hermitian P = V diag(w) Vᴴ. Only P and C have gradients."""

    name, arity, public = "lyapunov", 4, False

    def infer(self, p: Spec, c: Spec, w: Spec, v: Spec) -> Spec:
        return c

    def body(self, p: Node, c: Node, w: Node, v: Node) -> Node:
        return v @ spectra.over(v.mH @ c @ v, as_row(w) + as_column(w), unless=_both_vanish(w)) @ v.mH

    def vjp(self, g: Node, out: Node, p: Node, c: Node, w: Node, v: Node) -> Gradients:
        dc = self(p, g, w, v)
        return -(dc @ out.mH + out.mH @ dc), dc, None, None


def _of_tall(g: Node, q: Node, a: Node, s: Node, v: Node) -> Node:
    p, inner = q.mH @ a, q.mH @ g
    gradient = q @ Lyapunov()(p, inner - inner.mH, s, v)
    if a.shape[-2] == a.shape[-1]:
        return gradient
    twice_identity = (diagonals(p, 0, 0).astype(p.dtype) * 2).broadcast_to(p.shape)
    return gradient + (g - q @ inner) @ Lyapunov()(p, twice_identity, s, v)


def _both_vanish(values: Node) -> Node:
    return as_row(values) + as_column(values) <= as_row(spectra.rounding(values))
