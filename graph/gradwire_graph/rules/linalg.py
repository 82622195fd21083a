"""The shape rules of the gradients of solves, Cholesky factors and determinants."""

from gradwire_graph.checks import check_blas_size, check_cotangent, check_cotangent_dtype, check_shape, check_square
from gradwire_graph.rules.base import Rule, Verdict
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_SOLVE = ("a", "out", "out_grad")


def _check_solve(a: Spec, out: Spec, out_grad: Spec, **params: bool) -> Verdict:
    n = check_square("a", a)
    if out.dtype != a.dtype:
        raise InvalidArgumentError(f"out has dtype {out.dtype}; expected {a.dtype}, that of a")
    if a.shape[:-1] not in (out.shape, out.shape[:-1]):
        raise InvalidArgumentError(
            f"out has shape {out.shape}; expected {a.shape[:-1]}, with or without a last dimension of columns, "
            f"as a has shape {a.shape}"
        )
    check_cotangent("out_grad", out_grad, "out", out)
    check_blas_size("out", out)
    factoring = 0 if "lower" in params else n * a.size
    return Verdict((a, out), factoring + 4 * n * out.size, params)


def _check_cholesky(out: Spec, out_grad: Spec) -> Verdict:
    n = check_square("out", out)
    check_cotangent("out_grad", out_grad, "out", out)
    return Verdict((out,), 2 * n * out.size)


def _check_determinant(x: Spec, **cotangents: Spec | None) -> Verdict:
    n = check_square("x", x)
    for name, cotangent in cotangents.items():
        if cotangent is not None:
            check_cotangent_dtype(name, cotangent, "x", x)
            check_shape(name, cotangent, x.shape[:-2], f"one for each matrix of x, which has shape {x.shape}")
    return Verdict((x,), 4 * n * x.size)


SOLVE = Rule(_check_solve, tensors=_SOLVE, required=_SOLVE)
SOLVE_TRIANGULAR = Rule(_check_solve, tensors=_SOLVE, required=_SOLVE, params=("lower",))
CHOLESKY = Rule(_check_cholesky, tensors=("out", "out_grad"), required=("out", "out_grad"))
DET = Rule(_check_determinant, tensors=("x", "out_grad"), required=("x", "out_grad"))
SLOGDET = Rule(_check_determinant, tensors=("x", "sign_grad", "logabsdet_grad"), required=("x",))
