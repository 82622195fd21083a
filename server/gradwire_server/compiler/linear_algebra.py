"""Rewrites that save whole factorisations and products of large matrices. Like `simplify`'s, they keep derivatives.

Ops on one matrix already share its factorisation, since their bodies build the same node.
"""

import math

from gradwire_graph.graph import Node, Op, Rewrite, apply
from gradwire_graph.matrices.facts import facts_of, is_symmetric, transposes_matrices
from gradwire_graph.ops.linalg import Cholesky, Matmul, Solve, SolveTriangular
from gradwire_graph.ops.linalg.definite import BACKWARD, FORWARD, CholeskySolve
from gradwire_graph.ops.shape_ops import Broadcast, Diagonal
from gradwire_server.compiler.simplify import unbroadcast


def one_factorisation(op: Op, a: Node, b: Node) -> Node | None:
    """A matrix that is broadcast over a batch is solved once, with the right-hand sides as its columns."""
    if not isinstance(a.op, Broadcast) or unbroadcast(a).spec.size != a.shape[-1] ** 2 or not b.spec.size:
        return None
    matrix, (*batch, n, k) = unbroadcast(a), b.shape
    if matrix.shape[-2:] != (n, n):
        return None
    rows = b.mT.reshape((math.prod(batch) * k, n))
    return op(matrix.reshape((n, n)), rows.mT).mT.reshape((*batch, k, n)).mT


def solve_by_substitution(op: Solve, a: Node, b: Node) -> Node | None:
    """A triangular matrix needs no factorisation, whichever solver is given it."""
    facts = facts_of(a)
    return SolveTriangular(facts.is_lower, op.adjoint)(a, b) if facts.is_lower or facts.is_upper else None


def solve_by_lower_factor(op: SolveTriangular, a: Node, b: Node) -> Node | None:
    """A solve with a Cholesky factor reads the lower one, as it was before any adjoint, `tril` or `triu`.

    It needs no checks, since the factor's pivots are positive.
    """
    facts = facts_of(a)
    if not isinstance(facts.source.op, Cholesky):
        return None
    reads_zeros = facts.is_upper if op.lower else facts.is_lower
    if reads_zeros or (a.is_complex and facts.is_transposed != facts.is_conjugated):
        return None
    return (BACKWARD if op.adjoint != facts.is_transposed else FORWARD)(facts.source, b)


def diagonal_of_source(op: Op, a: Node) -> Node | None:
    """A transpose, `tril` and `triu` leave the diagonal as it was."""
    if (facts := facts_of(a)).source is a:
        return None
    return op(facts.source).conj() if facts.is_conjugated else op(facts.source)


def transpose_of_symmetric(op: Op, a: Node) -> Node | None:
    """A matrix that is read both along and across would have to be stored whole."""
    return a if transposes_matrices(op) and is_symmetric(a) else None


def log_determinant_of_factor(op: Op, a: Node) -> tuple[Node, Node] | None:
    """A Cholesky factor's determinant is the product of its diagonal, which is positive."""
    if a.is_complex or not isinstance(facts_of(a).source.op, Cholesky):
        return None
    pivots = Diagonal()(a)
    return apply("sign", pivots).reduce("prod", -1), apply("log", pivots).reduce("sum", -1)


def both_triangles(op: Op, factor: Node, w: Node) -> Node | None:
    """L⁻ᴴ (L⁻¹ b), as in SciPy's `cho_solve`."""
    if not isinstance(factor.op, Cholesky) or op != BACKWARD:
        return None
    is_whitened = w.op == FORWARD and w.inputs[0] is factor
    return CholeskySolve()(factor.inputs[0], w.inputs[1]) if is_whitened else None


def thin_cotangent(op: Op, inverse: Node, cotangent: Node) -> Node | None:
    """For the gradient of an inverse, −Yᴴ (u v) Yᴴ is −(Yᴴ u)(v Yᴴ), which is far less work if u has few columns."""
    if not isinstance(cotangent.op, Matmul) or cotangent.dtype != inverse.dtype:
        return None
    u, v = cotangent.inputs
    return -(inverse.mH @ u) @ (v @ inverse.mH) if 8 * u.shape[-1] < u.shape[-2] else None


RULES: dict[str, list[Rewrite]] = {
    "solve": [one_factorisation, solve_by_substitution],
    "solve_triangular": [one_factorisation, solve_by_lower_factor],
    "substitute": [one_factorisation, both_triangles],
    "cholesky_solve": [one_factorisation],
    "whiten": [one_factorisation],
    "diagonal": [diagonal_of_source],
    "transpose": [transpose_of_symmetric],
    "slogdet": [log_determinant_of_factor],
    "inverse_grad": [thin_cotangent],
}
