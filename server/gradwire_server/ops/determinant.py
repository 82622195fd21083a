"""The gradients of the determinant, and of its sign and logarithm."""

from gradwire_graph.rules import RULES
from gradwire_graph.rules.base import Plan
from gradwire_server.ops import factors, product
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack, widen
from gradwire_server.ops.layout import Layout, Signature


def layout(plan: Plan) -> Layout:
    square = plan.results[0].shape[-2:]
    cotangents = {name: (1, 1) if name in plan.read else None for name in RULES[plan.op].tensors[1:]}
    return Layout.of(plan, {"x": square, **cotangents}, square, temporaries=24 if plan.op == "det_grad" else 8)


def det(be: Primitives, signature: Signature, a: Stack, g: Stack) -> Outcome:
    """dA = g adj(A)ᴴ, which for a regular A is g·conj(det A)·A⁻ᴴ.

    With A[order] = L U, adj(A) = ±adj(U) L⁻¹ P. If U has zeros on its diagonal, the first at i and the last at j, let
    Z be the inverse of U with ones in their place. Then adj(U) = c·Z[:, i] Z[j, :], where the cofactor c is the
    determinant of U with 1 added at (j, i). It all runs in double precision, and c keeps its exponent apart.
    """
    xp, n = be.xp, a.shape[1]
    lu = factors.LU.of(be, widen(be, a))
    u, index = be.triu(lu.packed), xp.arange(n)
    zero = u.diagonal(0, 1, 2) == 0
    singular = xp.any(zero, axis=1)[:, None, None]
    i, j = xp.argmax(zero, axis=1)[:, None, None], (n - 1) - xp.argmax(zero[:, ::-1], axis=1)[:, None, None]

    regular = xp.where(zero[:, None, :] & (index[:, None] == index), 1, u)
    z = be.solve_triangular(regular, factors.identity(be, u), lower=False, adjoint=True)  # Zᴴ
    z = xp.where(singular, xp.take_along_axis(z, j, 2) * xp.take_along_axis(z, i, 1), z)
    da = lu.unpermute(be, be.solve_triangular(lu.packed, z, lower=True, adjoint=True, unit=True))

    corner = singular & (index[:, None] == j) & (index == i)
    c, exponent = factors.LU.of(be, xp.where(corner, 1, u)).scaled_det(be)
    g, g_exponent = product.split(xp, widen(be, g))
    da = product.scale(xp, da * (g * xp.conj(xp.where(lu.odd[:, None, None], -c, c))), exponent + g_exponent)
    return Outcome((factors.or_nan(be, lu.finite, da),))


def slogdet(be: Primitives, signature: Signature, a: Stack, d_sign: Stack | None, d_log: Stack | None) -> Outcome:
    """dA = (Re d_log + i·Im(conj(sign)·d_sign))·A⁻ᴴ"""
    xp, lu = be.xp, factors.LU.of(be, a)
    g = xp.zeros((a.shape[0], 1, 1), a.dtype) if d_log is None else d_log
    if a.dtype.kind == "c":
        g = widen(be, g).real
        if d_sign is not None:
            g = g + 1j * (xp.conj(widen(be, lu.slogdet(be)[0]))[:, None, None] * widen(be, d_sign)).imag
    return Outcome((be.elementwise("multiply", lu.inverse(be, adjoint=True), be.cast(g, a.dtype)),), lu.faults(be))


def _explain(plan: Plan, item: int, fault: int) -> str:
    return factors.singular(plan.results[0].shape[:-2], item, fault)


DET = Op(layout, det)
SLOGDET = Op(layout, slogdet, _explain)
