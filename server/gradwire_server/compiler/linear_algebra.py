"""Rewrites that save whole factorisations and products of large matrices. Like `simplify`'s, they keep derivatives.

Ops on one matrix already share its factorisation, since their bodies build the same node.
"""

import math

import numpy as np

from gradwire_graph.graph import Gradients, Node, Op, Rewrite, Stackwise
from gradwire_graph.ops.factorisations import CholeskyInverse
from gradwire_graph.ops.linalg import Cholesky, Matmul, Solve, SolveTriangular, Triangle
from gradwire_graph.ops.shape_ops import Broadcast, Diagonal, DiagonalMatrix, Reshape, Transpose
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.compiler.simplify import unbroadcast

# How far a pattern is followed into a graph. Without a limit, shared nodes could make the search exponential.
_DEPTH = 8


class CholeskySolve(Stackwise):
    """(a, b): a⁻¹ b, by the Cholesky factor of a. Its gradient goes to a directly, and not through the factor."""

    name, arity, public = "cholesky_solve", 2, False

    def infer(self, a: Spec, b: Spec) -> Spec:
        return b

    def body(self, a: Node, b: Node) -> Node:
        factor = Cholesky()(a)
        return SolveTriangular(lower=True, adjoint=True)(factor, SolveTriangular(lower=True)(factor, b))

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        db = self(a, g)
        return (db @ out.mH + out @ db.mH) * -0.5, db


class DefiniteInverse(Stackwise):
    """The inverse of a real matrix, by its Cholesky factor. Likewise, its gradient does not go through the factor."""

    name, public = "definite_inverse", False

    def infer(self, a: Spec) -> Spec:
        return a

    def body(self, a: Node) -> Node:
        return CholeskyInverse()(Cholesky()(a))

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [-Sandwich()(out, Cholesky()(a), g)]


class Sandwich(Stackwise):
    """(s, L, v): s v s, for the real inverse s of L Lᵀ and the symmetric part of v.

    L only lets a library reach the same result in half the arithmetic, so the gradient goes to s alone.
    """

    name, arity, public = "sandwich", 3, False

    def infer(self, s: Spec, factor: Spec, v: Spec) -> Spec:
        return v

    def evaluate(self, s: Array, factor: Array, v: Array) -> Array:
        product = s @ v @ s
        return np.asarray((product + product.swapaxes(-1, -2)) / 2)

    def vjp(self, g: Node, out: Node, s: Node, factor: Node, v: Node) -> Gradients:
        half = (g + g.mT) @ s @ (v + v.mT)
        return (half + half.mT) * 0.25, None, self(s, factor, g)


def one_factorisation(op: Op, a: Node, b: Node) -> Node | None:
    """A matrix that is broadcast over a batch is solved once, with the right-hand sides as its columns."""
    if not isinstance(a.op, Broadcast) or unbroadcast(a).spec.size != a.shape[-1] ** 2 or not b.spec.size:
        return None
    matrix, (*batch, n, k) = unbroadcast(a), b.shape
    if matrix.shape[-2:] != (n, n):
        return None
    rows = b.mT.reshape((math.prod(batch) * k, n))
    return op(matrix.reshape((n, n)), rows.mT).mT.reshape((*batch, k, n)).mT


def solve_by_factor(op: Solve | SolveTriangular, a: Node, b: Node) -> Node | None:
    """A Cholesky factor, or its transpose, is triangular whichever solver is given it."""
    if isinstance(op, Solve) and isinstance(a.op, Cholesky):
        return SolveTriangular(True, op.adjoint)(a, b)
    factor = _transposed(a)
    if factor is None or a.is_complex or not isinstance(factor.op, Cholesky) or getattr(op, "lower", False):
        return None
    return SolveTriangular(True, not op.adjoint)(factor, b)


def both_triangles(op: SolveTriangular, factor: Node, w: Node) -> Node | None:
    """L⁻ᴴ (L⁻¹ b), as in SciPy's `cho_solve`."""
    if not isinstance(factor.op, Cholesky) or op != SolveTriangular(True, True) or not _whitened_by(factor, w):
        return None
    return CholeskySolve()(factor.inputs[0], w.inputs[1])


def positive_pivots(op: Op, x: Node) -> Node | None:
    """A Cholesky factor's diagonal is its own absolute value."""
    return x if _is_pivots(x) else None


def log_of_squared_pivots(op: Op, x: Node) -> Node | None:
    """2·log diag(L) is the spelling of a log-determinant that `gaussian_likelihood` knows."""
    return op(x.inputs[0]) * 2 if x.op.name == "square" and _is_pivots(x.inputs[0]) else None


def gaussian_likelihood(op: Op, factor: Node, cotangent: Node) -> Node | None:
    """The gradient of a log-determinant and of quadratic forms is one inverse and a low-rank term for each form.

    That takes a quarter of the arithmetic of the general formula.
    """
    if factor.is_complex or not isinstance(factor.op, Cholesky):
        return None
    total = None
    for term in _terms(cotangent, _DEPTH):
        gradient = _of_log_determinant(factor, term) or _of_quadratic_form(factor, term)
        if gradient is None:
            return None
        total = gradient if total is None else total + gradient
    return total


def thin_cotangent(op: Op, inverse: Node, cotangent: Node) -> Node | None:
    """For the gradient of an inverse, −Yᴴ (u v) Yᴴ is −(Yᴴ u)(v Yᴴ), which is far less work if u has few columns."""
    if not isinstance(cotangent.op, Matmul) or cotangent.dtype != inverse.dtype:
        return None
    u, v = cotangent.inputs
    return -(inverse.mH @ u) @ (v @ inverse.mH) if 8 * u.shape[-1] < u.shape[-2] else None


def _of_log_determinant(factor: Node, term: Node) -> Node | None:
    """c·Σ log diag(L) gives L the cotangent c / diag(L), and the matrix (c/2)·(L Lᵀ)⁻¹."""
    if not isinstance(term.op, DiagonalMatrix):
        return None
    weight = _coefficient(term.inputs[0], Diagonal()(factor), reciprocal=True)
    return None if weight is None else DefiniteInverse()(factor.inputs[0]) * (weight * 0.5)


def _of_quadratic_form(factor: Node, term: Node) -> Node | None:
    """If w = L⁻¹ b has the cotangent c·w, then L has tril(−(L⁻ᵀ c·w) wᵀ), and the matrix −(c/2)·α αᵀ for α = L⁻ᵀ w."""
    if term.op != Triangle(lower=True) or not isinstance(term.inputs[0].op, Matmul):
        return None
    minus_db, w_transposed = term.inputs[0].inputs
    db, w, backward = -minus_db, w_transposed.mT, SolveTriangular(lower=True, adjoint=True)
    if db.op != backward or db.inputs[0] is not factor or not _whitened_by(factor, w):
        return None
    if (weight := _coefficient(db.inputs[1], w, reciprocal=False)) is None:
        return None
    alpha = backward(factor, w)
    return (alpha * (weight * -0.5)) @ alpha.mT


def _coefficient(node: Node, base: Node, reciprocal: bool, depth: int = _DEPTH) -> Node | None:
    """The scalar c, if the node is c·base, or with `reciprocal` c/base, in any shape."""
    node, base = _unshaped(node), _unshaped(base)
    if node is base and not reciprocal:
        return node.graph.constant(1, node.dtype)
    if not depth or node.spec.size != base.spec.size:
        return None

    def of(part: Node) -> Node | None:
        return _coefficient(part, base, reciprocal, depth - 1)

    match node.op.name, [_scalar(part) for part in node.inputs]:
        case "negative", _ if c := of(node.inputs[0]):
            return -c
        case "add", _ if (c := of(node.inputs[0])) and (d := of(node.inputs[1])):
            return c + d
        case "multiply" | "matmul", [Node() as scalar, None] if c := of(node.inputs[1]):
            return scalar * c
        case "multiply" | "matmul", [None, Node() as scalar] if c := of(node.inputs[0]):
            return scalar * c
        case "divide", [Node() as scalar, None] if reciprocal and _unshaped(node.inputs[1]) is base:
            return scalar
    return None


def _scalar(node: Node) -> Node | None:
    return node.reshape(()) if node.spec.size == 1 else None


def _unshaped(node: Node) -> Node:
    """The same elements in the same order."""
    while isinstance(node.op, Reshape | Broadcast) and node.inputs[0].spec.size == node.spec.size:
        node = node.inputs[0]
    return node


def _terms(node: Node, depth: int) -> list[Node]:
    if node.op.name != "add" or not depth or any(part.shape != node.shape for part in node.inputs):
        return [node]
    return [term for part in node.inputs for term in _terms(part, depth - 1)]


def _transposed(a: Node) -> Node | None:
    """What the node is the matrix transpose of."""
    rank = len(a.shape)
    return a.inputs[0] if a.op == Transpose((*range(rank - 2), rank - 1, rank - 2)) else None


def _is_pivots(x: Node) -> bool:
    return isinstance(x.op, Diagonal) and isinstance(x.inputs[0].op, Cholesky) and not x.is_complex


def _whitened_by(factor: Node, w: Node) -> bool:
    return w.op == SolveTriangular(lower=True) and w.inputs[0] is factor


RULES: dict[str, list[Rewrite]] = {
    "solve": [one_factorisation, solve_by_factor],
    "solve_triangular": [one_factorisation, solve_by_factor, both_triangles],
    "substitute": [one_factorisation],
    "absolute": [positive_pivots],
    "log": [log_of_squared_pivots],
    "cholesky_grad": [gaussian_likelihood],
    "inverse_grad": [thin_cotangent],
}
