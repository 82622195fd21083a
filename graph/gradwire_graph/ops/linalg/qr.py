"""The QR factorisation and its gradient: tall, square or wide; reduced, complete or R alone."""

from collections.abc import Sequence

import numpy as np

from gradwire_graph.checks import Shape, check_blas_size, check_cotangent, check_matrix, check_shape
from gradwire_graph.graph import Gradients, Node, Stackwise, Step, apply, where
from gradwire_graph.ops.elementwise import partwise
from gradwire_graph.ops.factorisations import BASIS_JUMPS, Checked, Substitute
from gradwire_graph.ops.gradient_op import Gradient, cast_all, in_double
from gradwire_graph.ops.shape_ops import Concatenate, Diagonal, as_matrices, padded, tril, triu
from gradwire_graph.ops.sources import diagonals, indices
from gradwire_graph.ops.triangles import first_zero
from gradwire_proto.dtypes import FLOAT32, INT32, REAL, Array, DType, compute_dtype, epsilon
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# From this order on, it pays to skip a triangle's block of zeros.
_MIN_HALVED_ORDER = 256


class Qr(Stackwise):
    """Q and R, with LAPACK's signs."""

    name = "qr"
    complete: bool

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_matrix("a", a)
        check_blas_size("a", a)
        *batch, m, n = a.shape
        k = m if self.complete else min(m, n)
        return Spec((*batch, m, k), a.dtype), Spec((*batch, k, n), a.dtype)

    def flops(self, *inputs: Spec) -> int:
        q, _ = self.infer(*inputs)
        return 4 * q.shape[-1] * max(q.size, inputs[0].size)

    def evaluate(self, a: Array) -> tuple[Array, ...]:
        return tuple(np.linalg.qr(a, "complete") if self.complete else np.linalg.qr(a))

    def vjp(self, g: tuple[Node | None, Node | None], out: tuple[Node, Node], a: Node) -> Gradients:
        return [QrGrad.of(q=out[0], r=out[1], q_grad=g[0], r_grad=g[1])[0]]


class QrGrad(Gradient):
    name, fault = "qr_grad", "dependent"
    tensors, required = ("q", "r", "q_grad", "r_grad", "x"), ("r",)

    @property
    def unread(self) -> tuple[str, ...]:
        return ("x",) if "q" in self.names else ()

    def check(self, q: Spec | None, r: Spec, q_grad: Spec | None, r_grad: Spec | None, x: Spec | None) -> Spec:
        check_matrix("r", r)
        for name, spec in (("q", q), ("x", x)):
            if spec is not None:
                check_matrix(name, spec)
                if spec.dtype != r.dtype:
                    raise InvalidArgumentError(f"{name} has dtype {spec.dtype}; expected {r.dtype}, that of r")
        result = _check_mode_r(r, q_grad, x) if q is None else _check_factors(q, r, q_grad, x)
        check_cotangent("r_grad", r_grad, "r", r)
        check_blas_size("x", result)
        return result

    def flops(self, *inputs: Spec) -> int:
        tensors = self.named(inputs)
        q, result = tensors["q"], self.check(**tensors)  # type: ignore[arg-type]
        m, n = result.shape[-2:]
        complement = 4 * q.size * m if q is not None and "q_grad" in self.names and q.shape[-1] > n else 0
        return (12 if q is None else 8) * result.size * min(m, n) + complement

    def computed_in(self, dtype: DType, inputs: Sequence[Node], linear: bool = False) -> Step:
        tensors = self.named(inputs)
        # 100·eps of the coarser of Q and dQ, but 4·eps for 16 bits, where 100·eps would let anything pass.
        coarsest = max(epsilon(node.dtype) for name in ("q", "r", "q_grad") if (node := tensors[name]))
        tolerance = (100 if coarsest <= epsilon(FLOAT32) else 4) * coarsest
        return (self.formula(**cast_all(tensors, dtype), tolerance=tolerance, linear=linear),)

    def smooth_body(self, *inputs: Node) -> Node:
        """It takes no shortcut that depends on the cotangent's values."""
        (dx,) = self.computed_in(compute_dtype(*[node.dtype for node in inputs]), inputs, linear=True)
        return dx.astype(inputs[self.names.index("r")].dtype)

    def formula(
        self,
        q: Node | None,
        r: Node,
        q_grad: Node | None,
        r_grad: Node | None,
        x: Node | None,
        *,
        tolerance: float,
        linear: bool,
    ) -> Node:
        tall = q or x
        assert tall is not None
        shape = tall.shape[-2], r.shape[-1]
        k, j = min(shape), pivots_needed(shape, r.dtype)
        dr, r = r_grad and triu(r_grad.part(-2, 0, k)), triu(r.part(-2, 0, k))
        codes = first_zero(Diagonal()(_corner(r, j))) if j else r.graph.full(r.shape[:-2], 0, INT32)
        if q is None:
            q = _recompute_q(tall, r)
        elif q_grad is not None and q.shape[-1] > k:
            q_grad, jumps = _fold_complement(q, q_grad, k, tolerance, linear)
            codes = where(jumps & codes.equals(0), BASIS_JUMPS, codes)
        return Checked("dependent")(_reduced(q.part(-1, 0, k), r, q_grad, dr, j), codes)


def pivots_needed(shape: Shape, dtype: DType) -> int:
    """How many pivots the gradient of a matrix divides by. The last cancels in a real matrix that is not tall."""
    m, n = shape
    return m - 1 if m <= n and dtype in REAL else min(m, n)


def _check_factors(q: Spec, r: Spec, q_grad: Spec | None, x: Spec | None) -> Spec:
    *batch, m, columns = q.shape
    n = r.shape[-1]
    if r.shape != (*batch, columns, n) or columns not in (m, min(m, n)):
        raise InvalidArgumentError(
            f"q has shape {q.shape} and r {r.shape}; expected (..., m, k) and (..., k, n) "
            "with k = min(m, n), or k = m for the complete factors"
        )
    check_cotangent("q_grad", q_grad, "q", q)
    if x is not None:
        check_shape("x", x, (*batch, m, n), "the shape of q @ r")
    return Spec((*batch, m, n), r.dtype)


def _check_mode_r(r: Spec, q_grad: Spec | None, x: Spec | None) -> Spec:
    if q_grad is not None:
        raise InvalidArgumentError("q_grad is given but q is missing")
    if x is None:
        raise InvalidArgumentError('x is missing; without q (mode "r"), the gradient needs the factorised matrix')
    *batch, m, n = x.shape
    if r.shape != x.shape:  # SciPy's mode "r" keeps the rows of zeros
        check_shape("r", r, (*batch, min(m, n), n), f"as x has shape {x.shape}")
    return x


def _reduced(q: Node, r: Node, dq: Node | None, dr: Node | None, j: int) -> Node:
    """With P = Qᴴ dQ − dR Rᴴ and N = tril(P − Pᴴ, −1) + i·Im diag(P):

        B = Q N + (I − Q Qᴴ) dQ
        dA = Q dR, and then dA[:, :j] += B[:, :j] R[:j, :j]⁻ᴴ

    This equals the usual form (Roberts and Roberts, arXiv:2009.10071), but it needs no A, and it
    never divides by a last pivot that cancels. Below, Q is taken out as a factor, so that one product
    serves both terms: dA = Q (dR + (N − Qᴴ dQ) R⁻ᴴ) + dQ R⁻ᴴ. Unless Q is tall, the dQ terms cancel.
    """
    *batch, m, k = q.shape
    divisor = _corner(r, k)
    if j < k:  # the last column of N is zero, so 1 can stand in for the last pivot
        row, column = indices(r.graph, (k, k))
        divisor = where((row + column).equals(2 * j), 1, divisor)
    qh_dq = q.graph.full((*batch, k, k), 0, q.dtype) if dq is None else q.mH @ dq
    p = qh_dq if dr is None else qh_dq - _upper_times_adjoint(dr, r)
    n = tril(p - p.mH, -1)
    if p.is_complex:
        n = where(diagonals(p, 0, 0), apply("complex", 0, p.imag), n)
    if m > k:
        n -= qh_dq

    inner = q.graph.full(r.shape, 0, r.dtype) if dr is None else dr
    if j:
        quotient = _over_adjoint(n, divisor) if m > k else _lower_over_adjoint(n, divisor)
        inner += padded(quotient, -1, r.shape[-1])
    return q @ inner + _over_adjoint(dq, r) if dq is not None and m > k else q @ inner


def _recompute_q(a: Node, r: Node) -> Node:
    """The Q that goes with the caller's R, whose rows may differ from ours by a sign or phase."""
    q, ours = Qr(complete=False).results(a)
    # The diagonal shows each row's sign, unless it is zero or rounding noise, as a last pivot may be.
    # So compare each row where it is largest beside the rest of its column.
    peak = abs(r).reduce("max", -2, keepdims=True)
    share = abs(r) / where(peak.equals(0), 1, peak)
    (column,) = indices(r.graph, r.shape[-1:])
    largest = where(share.equals(share.reduce("max", -1, keepdims=True)), column, r.shape[-1])
    chosen = column.equals(largest.reduce("min", -1, keepdims=True))
    ours, theirs = (where(chosen, factor, 0).reduce("sum", -1, keepdims=True) for factor in (ours, r))
    return q * where(ours.equals(0) | theirs.equals(0), 1, _phase(ours) * _phase(theirs).conj()).mT


def _fold_complement(q: Node, dq: Node, k: int, tolerance: float, linear: bool) -> tuple[Node, Node]:
    """Turns the cotangent [G₁ G₂] of a complete Q = [Q₁ Q₂] into that of Q₁, and flags where there is none."""
    m = q.shape[-1]
    q1, q2, g1, g2 = (in_double(each.part(-1, *columns)) for each in (q, dq) for columns in ((0, k), (k, m)))

    # Where Q₂ᴴG₂ is Hermitian the loss sees only the span of Q₂, and every QR algorithm gives
    # dQ₁ = G₁ − Q₂ G₂ᴴ Q₁. A matrix with NaN or inf goes this way too: they are values, not faults.
    h = q2.mH @ g2
    skew = _peak(h - h.mH)
    sees_basis = apply("isfinite", skew) & apply("isfinite", _peak(q1)) & (skew > _peak(g2) * tolerance)
    by_span = g1 - q2 @ (g2.mH @ q1)

    # Elsewhere differentiate LAPACK's Householder Q. With W = I − Q₁, T its first k rows,
    # Z = T⁻ᴴ Q₁[k:]ᴴ and C = T⁻¹ Wᴴ G₂: dQ₁ = G₁ − G₂ Zᴴ, plus Z Cᴴ on the first k rows and Cᴴ on the rest.
    w = diagonals(q1, 0, 0).astype(q1.dtype) - q1
    t_inverse_h = _over_adjoint(*Qr(complete=False).results(w.part(-2, 0, k)))
    z = t_inverse_h @ q1.part(-2, k, m).mH
    c_h = g2.mH @ w @ t_inverse_h
    by_basis = g1 - g2 @ z.mH + Concatenate(len(q.shape) - 2)(z @ c_h, c_h)

    # T's pivots are the reflectors' scales, each 0 or at least 1, so rounding cannot hide a singular T.
    jumps = apply("isfinite", _peak(q1)) & ~(_peak(t_inverse_h) * tolerance < 1)
    if linear:
        return by_basis.astype(q.dtype), jumps
    return where(as_matrices(sees_basis), by_basis, by_span).astype(q.dtype), sees_basis & jumps


def _over_adjoint(b: Node, r: Node) -> Node:
    """b r⁻ᴴ, for an upper triangular r."""
    return Substitute(lower=False, adjoint=False, unit=False)(r, b.mH).mH


def _upper_times_adjoint(a: Node, b: Node) -> Node:
    """a bᴴ, for upper triangular a and b. If they are large, their lower left quarters are left out."""
    k, n = a.shape[-2:]
    if k < _MIN_HALVED_ORDER:
        return a @ b.mH
    left = _corner(a, k // 2) @ _corner(b, k // 2).mH
    return a.part(-1, k // 2, n) @ b.part(-1, k // 2, n).mH + padded(padded(left, -1, k), -2, k)


def _lower_over_adjoint(b: Node, r: Node) -> Node:
    """As `_over_adjoint`, for a lower triangular b. The quotient is so too."""
    k = b.shape[-1]
    if k < _MIN_HALVED_ORDER:
        return _over_adjoint(b, r)
    top = padded(_over_adjoint(_corner(b, k // 2), _corner(r, k // 2)), -1, k)
    return Concatenate(len(b.shape) - 2)(top, _over_adjoint(b.part(-2, k // 2, k), r))


def _corner(r: Node, order: int) -> Node:
    return r.part(-2, 0, order).part(-1, 0, order)


def _peak(a: Node) -> Node:
    return abs(a).reduce("max", -2, -1)


def _phase(z: Node) -> Node:
    return partwise(lambda part: part / abs(z), z)
