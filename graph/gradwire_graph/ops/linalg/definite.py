"""Ops on a positive definite matrix that compute by its Cholesky factor, but whose gradients go straight to the matrix.

A gradient that goes through the factor takes several times the arithmetic. Only rewrites build these ops.
"""

from gradwire_graph.graph import Gradients, Node, Stackwise
from gradwire_graph.ops.factorisations import CholeskyInverse, Substitute
from gradwire_graph.ops.linalg.solves import Cholesky
from gradwire_graph.ops.shape_ops import Diagonal, as_matrices
from gradwire_proto.spec import Spec

# The two substitutions with a lower factor: L⁻¹ b and L⁻ᴴ b.
FORWARD, BACKWARD = (Substitute(lower=True, adjoint=adjoint, unit=False) for adjoint in (False, True))


class CholeskySolve(Stackwise):
    """(a, b): a⁻¹ b, by the Cholesky factor of a."""

    name, arity, public = "cholesky_solve", 2, False

    def infer(self, a: Spec, b: Spec) -> Spec:
        return b

    def body(self, a: Node, b: Node) -> Node:
        factor = Cholesky()(a)
        return BACKWARD(factor, FORWARD(factor, b))

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        db = self(a, g)
        return HermitianProduct()(db, out) * -0.5, db


class DefiniteInverse(Stackwise):
    """The inverse of a real matrix, by its Cholesky factor."""

    name, public = "definite_inverse", False

    def infer(self, a: Spec) -> Spec:
        return a

    def body(self, a: Node) -> Node:
        return CholeskyInverse()(Cholesky()(a))

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        product = out @ g @ out
        return [(product + product.mT) * -0.5]


class Whiten(Stackwise):
    """(a, b): L⁻¹ b, or L⁻ᵀ b, for the Cholesky factor L of a real matrix.

    Its derivative takes dL to be ½ da L⁻ᵀ. That keeps L Lᵀ equal to a, but lets L turn away from a triangle. So it is
    right, at every order, only within a result that any square root of a would give, such as the length of L⁻¹ b.
    """

    name, arity, public = "whiten", 2, False
    adjoint: bool = False

    def infer(self, a: Spec, b: Spec) -> Spec:
        return b

    def body(self, a: Node, b: Node) -> Node:
        return (BACKWARD if self.adjoint else FORWARD)(Cholesky()(a), b)

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        db = Whiten(not self.adjoint)(a, g)
        left, right = (CholeskySolve()(a, g), out) if self.adjoint else (db, CholeskySolve()(a, b))
        return HermitianProduct()(left, right) * -0.25, db


class Pivots(Stackwise):
    """The diagonal of a real matrix's Cholesky factor.

    Its derivative shares the determinant's relative change evenly among the pivots. So it is right, at every order,
    only within a result that depends on them through their product.
    """

    name, public = "pivots", False

    def infer(self, a: Spec) -> Spec:
        return Diagonal().infer(a)

    def body(self, a: Node) -> Node:
        return Diagonal()(Cholesky()(a))

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [DefiniteInverse()(a) * as_matrices((g * out).reduce("mean", -1) * 0.5)]


class HermitianProduct(Stackwise):
    """x yᴴ + y xᴴ. As one op, it is known to be Hermitian."""

    name, arity, public = "hermitian_product", 2, False

    def infer(self, x: Spec, y: Spec) -> Spec:
        return Spec((*x.shape[:-1], x.shape[-2]), x.dtype)

    def body(self, x: Node, y: Node) -> Node:
        return x @ y.mH + y @ x.mH

    def vjp(self, g: Node, out: Node, x: Node, y: Node) -> Gradients:
        return (g + g.mH) @ y, (g + g.mH) @ x
