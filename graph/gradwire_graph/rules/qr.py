"""The shape rule of `qr_grad`."""

from gradwire_graph.checks import check_blas_size, check_cotangent, check_matrix, check_shape
from gradwire_graph.rules.base import Rule, Verdict
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


def _check(q: Spec | None, r: Spec, q_grad: Spec | None, r_grad: Spec | None, x: Spec | None) -> Verdict:
    check_matrix("r", r)
    for name, spec in (("q", q), ("x", x)):
        if spec is not None:
            check_matrix(name, spec)
            if spec.dtype != r.dtype:
                raise InvalidArgumentError(f"{name} has dtype {spec.dtype}; expected {r.dtype}, that of r")
    result = _check_mode_r(r, q_grad, x) if q is None else _check_factors(q, r, q_grad, x)
    check_cotangent("r_grad", r_grad, "r", r)

    m, n = result.shape[-2:]
    check_blas_size("x", result)
    flops = (12 if q is None else 8) * result.size * min(m, n)
    if q is not None and q_grad is not None and q.shape[-1] > n:
        flops += 4 * q.size * m
    return Verdict((result,), flops, unread=() if q is None else ("x",))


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


RULE = Rule(_check, tensors=("q", "r", "q_grad", "r_grad", "x"), required=("r",))
