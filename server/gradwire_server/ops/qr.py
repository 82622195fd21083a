"""The gradient of the QR factorisation: tall, square or wide; reduced, complete or R alone."""

import numpy as np

from gradwire_graph.rules.base import Plan
from gradwire_proto import dtypes
from gradwire_server.ops import factors
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack, widen
from gradwire_server.ops.layout import Layout, Signature

# The fault of a complete Q with no derivative. A positive fault is one more than the index of a zero pivot.
_SINGULAR_REFLECTOR = -1


def layout(plan: Plan) -> Layout:
    return Layout.of_matrices(plan, ("q", "r", "q_grad", "r_grad", "x"), temporaries=16)


def is_reduced(signature: Signature) -> bool:
    q = signature.inputs[0]
    return q is not None and q.shape[1] == min(signature.results[0].shape)


def pivots_needed(signature: Signature) -> int:
    """How many pivots the gradient divides by. The last cancels in a real matrix that is not tall."""
    m, n = signature.results[0].shape
    return m - 1 if m <= n and signature.compute in dtypes.REAL else min(m, n)


def formula(
    be: Primitives, signature: Signature, q: Stack | None, r: Stack, dq: Stack | None, dr: Stack | None, a: Stack | None
) -> Outcome:
    k, j = min(signature.results[0].shape), pivots_needed(signature)
    r = be.triu(r[:, :k])
    dr = None if dr is None else be.triu(dr[:, :k])
    faults = factors.zero_pivots(be, r[:, :j, :j]) if j else be.xp.zeros(r.shape[0], np.int32)
    if q is None:
        q = _recompute_q(be, a, r)
    elif dq is not None and q.shape[2] > k:
        dq, singular = _fold_complement(be, q, dq, k, _tolerance(signature))
        faults = be.xp.where(singular & (faults == 0), _SINGULAR_REFLECTOR, faults)
    return Outcome((_reduced(be, q[:, :, :k], r, dq, dr, j),), faults)


def _reduced(be: Primitives, q: Stack, r: Stack, dq: Stack | None, dr: Stack | None, j: int) -> Stack:
    """With P = Qᴴ dQ − dR Rᴴ and N = tril(P − Pᴴ, −1) + i·Im diag(P):

        B = Q N + (I − Q Qᴴ) dQ
        dA = Q dR, and then dA[:, :j] += B[:, :j] R[:j, :j]⁻ᴴ

    This equals the usual form (Roberts and Roberts, arXiv:2009.10071), but it needs no A, and it
    never divides by a last pivot that cancels. Below, Q is taken out as a factor, so that one product
    serves both terms: dA = Q (dR + (N − Qᴴ dQ) R⁻ᴴ) + dQ R⁻ᴴ. Unless Q is tall, the dQ terms cancel.
    """
    count, m, k = q.shape
    tall = m > k and dq is not None
    qh_dq = be.xp.zeros((count, k, k), q.dtype) if dq is None else be.matmul(q, dq, adjoint_a=True)
    p = qh_dq.copy() if tall else qh_dq
    if dr is not None:
        be.matmul(dr, r, adjoint_b=True, alpha=-1.0, add_to=p, upper=True)
    n = be.skew_lower(p)
    if tall:
        be.add(n, qh_dq, alpha=-1.0)

    inner = be.xp.zeros(r.shape, r.dtype) if dr is None else dr
    if j > 0:
        be.divide_by_adjoint(n[:, :, :j], r[:, :j, :j], lower=not tall)
        be.add(inner[:, :, :j], n[:, :, :j])
    if dq is None or not tall:
        return be.matmul(q, inner)
    da = dq.copy()
    be.divide_by_adjoint(da, r)
    return be.matmul(q, inner, add_to=da)


def _recompute_q(be: Primitives, a: Stack, r: Stack) -> Stack:
    """The Q that goes with the caller's R, whose rows may differ from ours by a sign or phase."""
    xp = be.xp
    q, ours = be.qr(a)
    # The diagonal shows each row's sign, unless it is zero or rounding noise, as a last pivot may be.
    # So compare each row where it is largest beside the rest of its column.
    size = xp.abs(widen(be, r))
    peak = xp.max(size, axis=1, keepdims=True)
    at = xp.argmax(size / xp.where(peak == 0, 1, peak), axis=2)[:, :, None]
    ours, theirs = (widen(be, xp.take_along_axis(factor, at, 2)) for factor in (ours, r))
    phase = xp.where((ours == 0) | (theirs == 0), 1, ours / xp.abs(ours) * xp.conj(theirs / xp.abs(theirs)))
    return be.cast(widen(be, q) * phase.swapaxes(1, 2), q.dtype)


def _fold_complement(be: Primitives, q: Stack, dq: Stack, k: int, tolerance: float) -> tuple[Stack, Stack]:
    """Turn the cotangent [G₁ G₂] of a complete Q = [Q₁ Q₂] into that of Q₁, and flag where there is none."""
    xp, dtype = be.xp, q.dtype
    q, dq = widen(be, q), widen(be, dq)
    q1, q2, g1, g2 = q[:, :, :k], q[:, :, k:], dq[:, :, :k], dq[:, :, k:]

    def peak(a: Stack) -> Stack:
        return xp.max(xp.abs(a), axis=(1, 2))

    # Where Q₂ᴴG₂ is Hermitian the loss sees only the span of Q₂, and every QR algorithm gives
    # dQ₁ = G₁ − Q₂ G₂ᴴ Q₁. A matrix with NaN or inf goes this way too: they are values, not faults.
    h = be.matmul(q2, g2, adjoint_a=True)
    skew = peak(h - xp.conj(h).swapaxes(1, 2))
    sees_basis = xp.isfinite(skew) & xp.isfinite(peak(q1)) & (skew > tolerance * peak(g2))
    by_span = g1 - be.matmul(q2, be.matmul(g2, q1, adjoint_a=True))

    # Elsewhere differentiate LAPACK's Householder Q. With W = I − Q₁, T its first k rows,
    # Z = T⁻ᴴ Q₁[k:]ᴴ and C = T⁻¹ Wᴴ G₂: dQ₁ = G₁ − G₂ Zᴴ, plus Z Cᴴ on the first k rows and Cᴴ on the rest.
    w = xp.eye(q.shape[1], k) - q1
    t_inverse_h, t_upper = be.qr(w[:, :k])
    t_inverse_h = xp.ascontiguousarray(t_inverse_h)
    be.divide_by_adjoint(t_inverse_h, t_upper)
    z = be.matmul(t_inverse_h, q1[:, k:], adjoint_b=True)
    c_h = be.matmul(be.matmul(g2, w, adjoint_a=True), t_inverse_h)
    by_basis = g1 - be.matmul(g2, z, adjoint_b=True) + xp.concatenate([be.matmul(z, c_h), c_h], axis=1)

    # T's pivots are the reflectors' scales, each 0 or at least 1, so rounding cannot hide a singular T.
    singular = sees_basis & ~(peak(t_inverse_h) * tolerance < 1)
    return be.cast(xp.where(sees_basis[:, None, None], by_basis, by_span), dtype), singular


def _tolerance(signature: Signature) -> float:
    """100·eps of the coarser of Q and dQ, but 4·eps for 16 bits, where 100·eps would let anything pass."""
    coarsest = max(dtypes.epsilon(spec.dtype) for spec in signature.inputs[0:3:2] if spec is not None)
    return (100 if coarsest <= dtypes.epsilon(dtypes.FLOAT32) else 4) * coarsest


def explain(plan: Plan, item: int, fault: int) -> str:
    matrix = factors.which_matrix(plan.results[0].shape[:-2], item)
    if fault == _SINGULAR_REFLECTOR:
        return (
            f"{matrix} has no derivative: q_grad depends on the basis in q's extra columns, which jumps "
            "where a column of the input needs no Householder reflection"
        )
    pivot = fault - 1
    return f"{matrix} has no derivative: pivot {pivot}, r[{pivot}, {pivot}], is zero, so its columns are dependent"


OP = Op(layout, formula, explain)
