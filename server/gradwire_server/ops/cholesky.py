"""The gradient of the Cholesky factorisation A = L Lᴴ."""

from gradwire_graph.rules.base import Plan
from gradwire_server.ops import factors
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack
from gradwire_server.ops.layout import Layout, Signature


def layout(plan: Plan) -> Layout:
    return Layout.of_matrices(plan, ("out", "out_grad"), temporaries=8)


def formula(be: Primitives, signature: Signature, factor: Stack, cotangent: Stack) -> Outcome:
    """dA is the Hermitian part of S = L⁻ᴴ Φ L⁻¹, where Φ is the lower triangle of Lᴴ dL with its diagonal halved.

    See Murray, arXiv:1602.07527. All the way to the last solve the matrices are triangular, which halves the work.
    """
    xp, (count, n, _) = be.xp, factor.shape
    u = be.triu(factors.adjoint(be, factor))
    product = xp.zeros(u.shape, u.dtype)
    # The half that makes a Hermitian part of S + Sᴴ is taken here.
    be.matmul(u, be.triu(factors.adjoint(be, cotangent)), adjoint_b=True, alpha=0.5, add_to=product, upper=True)
    phi = be.elementwise("where", factors.triangle(be, n, lower=True), product, xp.zeros((), u.dtype))
    del product
    diagonal = phi.reshape(count, n * n)[:, :: n + 1]
    diagonal[...] = be.elementwise("multiply", diagonal, xp.full((), 0.5, u.dtype))

    be.divide_by_adjoint(phi, u, lower=True)
    s_adjoint = factors.adjoint(be, phi)
    del phi, diagonal
    be.divide_by_adjoint(s_adjoint, u)
    da = factors.adjoint(be, s_adjoint)
    be.add(da, s_adjoint)
    finite = factors.is_finite(be, u)
    return Outcome((factors.or_nan(be, finite, da),), factors.zero_pivots(be, u, finite))


def _explain(plan: Plan, item: int, fault: int) -> str:
    return factors.not_positive(plan.results[0].shape[:-2], item, fault)


OP = Op(layout, formula, _explain)
