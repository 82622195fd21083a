"""The shape rule of `lu_unpack_grad`."""

from gradwire_graph.checks import check_cotangent_dtype, check_matrix, check_shape
from gradwire_graph.rules.base import Rule, Verdict
from gradwire_proto import dtypes
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


def _check(l_grad: Spec | None, u_grad: Spec | None, x: Spec | None) -> Verdict:
    if x is None:
        x = _packed(l_grad, u_grad)
    check_matrix("x", x)
    *batch, m, n = x.shape
    k = min(m, n)
    for name, grad, shape in (("l_grad", l_grad, (*batch, m, k)), ("u_grad", u_grad, (*batch, k, n))):
        if grad is not None:
            check_cotangent_dtype(name, grad, "x", x)
            check_shape(name, grad, shape, f"as x has shape {x.shape}")
    return Verdict((x,), unread=("x",))


def _packed(l_grad: Spec | None, u_grad: Spec | None) -> Spec:
    """The matrix that factors with these cotangents were unpacked from."""
    if l_grad is None or u_grad is None:
        absent = "l_grad" if l_grad is None else "u_grad"
        raise InvalidArgumentError(f"x is missing; without {absent}, only x can give the result's shape")
    check_matrix("l_grad", l_grad)
    check_matrix("u_grad", u_grad)
    *batch, m, k = l_grad.shape
    n = u_grad.shape[-1]
    if u_grad.shape != (*batch, k, n) or k != min(m, n):
        raise InvalidArgumentError(
            f"l_grad has shape {l_grad.shape} and u_grad {u_grad.shape}; "
            "expected (..., m, k) and (..., k, n) with k = min(m, n)"
        )
    same = l_grad.dtype == u_grad.dtype
    return Spec((*batch, m, n), l_grad.dtype if same else dtypes.compute_dtype(l_grad.dtype, u_grad.dtype))


RULE = Rule(_check, tensors=("l_grad", "u_grad", "x"), required=())
