"""The gradients of the Hermitian eigendecomposition, the singular value decomposition and pivoted LU."""

from gradwire_graph.checks import check_blas_size, check_cotangent, check_matrix, check_shape, check_square
from gradwire_graph.graph import Node
from gradwire_graph.ops import linalg, spectra
from gradwire_graph.ops.factorisations import Substitute
from gradwire_graph.ops.gradient_op import Gradient
from gradwire_graph.ops.shape_ops import Concatenate, padded, tril, triu
from gradwire_proto.dtypes import DType, real_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class EighGrad(Gradient):
    name, fault = "eigh_grad", "repeated"
    tensors, required = ("w", "v", "w_grad", "v_grad"), ("w", "v")

    def check(self, w: Spec, v: Spec, w_grad: Spec | None, v_grad: Spec | None) -> Spec:
        check_square("v", v)
        check_shape("w", w, v.shape[:-1], f"one for each column of v, which has shape {v.shape}")
        _check_dtype("w", w, real_dtype(v.dtype), "v")
        check_cotangent("w_grad", w_grad, "w", w)
        check_cotangent("v_grad", v_grad, "v", v)
        return v

    def flops(self, *inputs: Spec) -> int:
        return 6 * inputs[1].shape[-1] * inputs[1].size

    def formula(self, w: Node, v: Node, w_grad: Node | None, v_grad: Node | None) -> Node:
        w_grad = w_grad and w_grad.real
        gradient = spectra.eigh_gradient(w.real, v, w_grad, v_grad, spectra.numerical_uses(w_grad, v_grad))
        return gradient if v_grad else spectra.checked(gradient, [])


class SvdGrad(Gradient):
    name, fault = "svd_grad", "repeated"
    tensors, required = ("u", "s", "vh", "u_grad", "s_grad", "vh_grad"), ("u", "s", "vh")

    def check(self, u: Spec, s: Spec, vh: Spec, u_grad: Spec | None, s_grad: Spec | None, vh_grad: Spec | None) -> Spec:
        for name, spec in ("u", u), ("vh", vh):
            check_matrix(name, spec)
            check_blas_size(name, spec)
        (*batch, m, _), n = u.shape, vh.shape[-1]
        k = min(m, n)
        if (u.shape, vh.shape) not in [((*batch, m, a), (*batch, b, n)) for a, b in ((k, k), (m, n))]:
            raise InvalidArgumentError(
                f"u has shape {u.shape} and vh {vh.shape}; expected (..., m, k) and (..., k, n) with k = min(m, n), "
                "or two square matrices"
            )
        check_shape("s", s, (*batch, k), f"as u has shape {u.shape} and vh {vh.shape}")
        _check_dtype("vh", vh, u.dtype, "u")
        _check_dtype("s", s, real_dtype(u.dtype), "u")
        for name, cotangent, spec in ("u", u_grad, u), ("s", s_grad, s), ("vh", vh_grad, vh):
            check_cotangent(f"{name}_grad", cotangent, name, spec)
        return Spec((*batch, m, n), u.dtype)

    def flops(self, *inputs: Spec) -> int:
        u, _, vh = inputs[:3]
        return 10 * (u.size * u.shape[-1] + vh.size * vh.shape[-2])

    def formula(
        self, u: Node, s: Node, vh: Node, u_grad: Node | None, s_grad: Node | None, vh_grad: Node | None
    ) -> Node:
        s_grad, v_grad = s_grad and s_grad.real, vh_grad and vh_grad.mH
        uses = spectra.numerical_uses(s_grad, u_grad, v_grad)
        gradient = spectra.svd_gradient(u, s.real, vh.mH, (u_grad, s_grad, v_grad), uses)
        return gradient if u_grad or v_grad else spectra.checked(gradient, [])


class LuGrad(Gradient):
    """For A = P L U."""

    name, fault = "lu_grad", "singular"
    tensors, required = ("p", "l", "u", "l_grad", "u_grad"), ("p", "l", "u")

    def check(self, p: Spec, l: Spec, u: Spec, l_grad: Spec | None, u_grad: Spec | None) -> Spec:  # noqa: E741
        for name, spec in ("p", p), ("l", l), ("u", u):
            check_matrix(name, spec)
            check_blas_size(name, spec)
        (*batch, m, k), n = l.shape, u.shape[-1]
        if k != min(m, n) or u.shape != (*batch, k, n):
            raise InvalidArgumentError(
                f"l has shape {l.shape} and u {u.shape}; expected (..., m, k) and (..., k, n) with k = min(m, n)"
            )
        check_shape("p", p, (*batch, m, m), f"as l has shape {l.shape}")
        _check_dtype("u", u, l.dtype, "l")
        check_cotangent("l_grad", l_grad, "l", l)
        check_cotangent("u_grad", u_grad, "u", u)
        return Spec((*batch, m, n), l.dtype)

    def flops(self, *inputs: Spec) -> int:
        p, lower, upper = inputs[:3]
        return 2 * upper.shape[-1] * p.size + 6 * lower.shape[-1] * (lower.size + upper.size)

    def formula(self, p: Node, l: Node, u: Node, l_grad: Node | None, u_grad: Node | None) -> Node:  # noqa: E741
        l_grad, u_grad = (g or x.graph.full(x.shape, 0, x.dtype) for g, x in ((l_grad, l), (u_grad, u)))
        gradient = p @ lu_gradient(l, u, l_grad, u_grad)
        return gradient if l.shape[-2] > 1 else spectra.checked(gradient, [])


def lu_gradient(lower: Node, upper: Node, l_grad: Node, u_grad: Node) -> Node:
    """The gradient of L U is L⁻ᴴ (dU + X U⁻ᴴ), where X is the strictly lower part of Lᴴ dL − dU Uᴴ.

    That never divides by the pivot in the last row, so a square matrix that has lost one rank still has a gradient.
    """
    (m, k), n = lower.shape[-2:], upper.shape[-1]
    l_grad, u_grad, below = tril(l_grad, -1), triu(u_grad), Concatenate(len(lower.shape) - 2)
    if not (pivots := min(m - 1, n)):
        return u_grad
    x = tril(lower.mH @ l_grad - u_grad @ upper.mH, -1)
    x = below(x, l_grad.part(-2, k, m)) if m > k else x
    leading = upper.part(-2, 0, pivots).part(-1, 0, pivots)
    divided = padded(linalg.SolveTriangular(lower=False)(leading, x.part(-1, 0, pivots).mH).mH, -1, n)
    top, bottom = u_grad + divided.part(-2, 0, k), divided.part(-2, k, m)
    if m > k:
        top -= lower.part(-2, k, m).mH @ bottom
    top = Substitute(lower=True, adjoint=True, unit=True)(lower.part(-2, 0, k), top)
    return below(top, bottom) if m > k else top


def _check_dtype(name: str, spec: Spec, expected: DType, other: str) -> None:
    if spec.dtype != expected:
        raise InvalidArgumentError(f"{name} has dtype {spec.dtype}; expected {expected}, to go with {other}")
