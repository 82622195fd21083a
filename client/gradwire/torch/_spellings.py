"""Each of PyTorch's ways to write an op, and its handler.

A handler takes what PyTorch returned and the arguments that it was given, and returns the same result
with the server as its backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradwire._adapters import parameters
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire.torch._autograd import attach

Handler: TypeAlias = Callable[..., Any]


def inv(remote: Remote, result: Tensor, x: Tensor) -> Tensor:
    return attach(remote, Rule.of("inverse_grad"), [x], [result])[0]


def qr(remote: Remote, result: Any, x: Tensor, *_: Any, **__: Any) -> Any:
    q, r = result
    if q.ndim > 1:
        return type(result)(attach(remote, Rule.of("qr_grad"), [x], [q, r]))
    if remote.fallback and torch.is_grad_enabled():
        r = torch.linalg.qr(x).R  # mode "r" has no gradient in PyTorch to fall back on
    return type(result)((q, *attach(remote, Rule.of("qr_grad", without="q"), [x], [r])))


def lu_unpack(remote: Remote, result: Any, x: Tensor, *_: Any, **__: Any) -> Any:
    p, lower, upper = result
    if lower.ndim < 2:
        return result
    return type(result)((p, *attach(remote, Rule.of("lu_unpack_grad"), [x], [lower, upper])))


def solve(remote: Remote, result: Tensor, a: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if B.ndim == 1 or B.shape == a.shape[:-1]:
        return _solved(remote, Rule.of("solve_grad"), result[..., None], a, B[..., None], left=True)[..., 0]
    return _solved(remote, Rule.of("solve_grad"), result, a, B, left)


def solve_triangular(
    remote: Remote, result: Tensor, a: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if unitriangular:
        a = a.masked_fill(torch.eye(a.shape[-1], dtype=torch.bool, device=a.device), 1)
    return _solved(remote, Rule.of("solve_triangular_grad", lower=upper != left), result, a, B, left)


def _solved(remote: Remote, rule: Rule, result: Tensor, a: Tensor, b: Tensor, left: bool) -> Tensor:
    if not left:  # X A = B is Aᵀ Xᵀ = Bᵀ
        return _solved(remote, rule, result.mT, a.mT, b.mT, left=True).mT
    return attach(remote, rule, [a.expand(*result.shape[:-2], -1, -1), b.expand(result.shape)], [result])[0]


def cholesky(remote: Remote, result: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    return cholesky(remote, result.mT, x.mT).mT if upper else attach(remote, Rule.of("cholesky_grad"), [x], [result])[0]


def det(remote: Remote, result: Tensor, x: Tensor) -> Tensor:
    return attach(remote, Rule.of("det_grad"), [x], [result])[0]


def slogdet(remote: Remote, result: Any, x: Tensor) -> Any:
    return type(result)(attach(remote, Rule.of("slogdet_grad"), [x], result))


def eigh(remote: Remote, result: Any, x: Tensor, UPLO: str = "L") -> Any:
    return type(result)(attach(remote, Rule.of("eigh_grad"), [x], result))


def svd(remote: Remote, result: Any, x: Tensor, *_: Any, **__: Any) -> Any:
    return type(result)(attach(remote, Rule.of("svd_grad"), [x], result))


def lu(remote: Remote, result: Any, x: Tensor, *, pivot: bool = True) -> Any:
    if not pivot:  # then there is no P to send
        return result
    _, lower, upper = attach(remote, Rule.of("lu_grad"), [x], [result.P.clone(), result.L, result.U])
    return type(result)((result.P, lower, upper))


def _with_info(
    handler: Handler, remote: Remote, result: Any, *args: Any, check_errors: bool = False, **options: Any
) -> Any:
    """For the functions that end in _ex."""
    return type(result)((handler(remote, result[0], *args, **options), result.info))


def _fill_diagonal(remote: Remote, result: Tensor, x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    return attach(remote, Rule.of("fill_diagonal_grad", offset=0, wrap=wrap, batch_dims=0), [x], [result])[0]


def reduction(
    kind: str, remote: Remote, result: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    rule = Rule.of("reduce_grad", kind=kind, axes=parameters.torch_axes(kind, x.shape, dim))
    return attach(remote, rule, [x if dtype is None else x.to(dtype)], [result])[0]


def _extreme(kind: str, remote: Remote, result: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    """With a dim, the gradient goes to the index that PyTorch returns. With another tensor, it is no reduction."""
    return result if args or options else reduction(kind, remote, result, x)


def _vector_norm(remote: Remote, result: Tensor, x: Tensor, ord: Any = 2, *args: Any, **options: Any) -> Tensor:
    return reduction("frobenius_norm", remote, result, x, *args, **options) if ord in (2, "fro", None) else result


def _matrix_norm(
    remote: Remote, result: Tensor, x: Tensor, ord: Any = "fro", dim: Any = (-2, -1), *args: Any, **options: Any
) -> Tensor:
    return _vector_norm(remote, result, x, 2, dim, *args, **options) if ord in ("fro", None) else result


def _linalg_norm(
    remote: Remote, result: Tensor, x: Tensor, ord: Any = None, dim: Any = None, *args: Any, **options: Any
) -> Tensor:
    # Of a matrix, ord=2 is the spectral norm.
    of_matrix = len(parameters.torch_axes("norm", x.shape, dim)) == 2
    return (_matrix_norm if of_matrix else _vector_norm)(remote, result, x, ord, dim, *args, **options)


def _norm(remote: Remote, result: Tensor, x: Tensor, p: Any = "fro", **options: Any) -> Tensor:
    return _vector_norm(remote, result, x, p, **options)


def _function_and_method(name: str, handler: Handler) -> dict[Any, Handler]:
    return {getattr(torch, name): handler, getattr(Tensor, name): handler}


SPELLINGS: dict[str, dict[Any, Handler]] = {
    "inv": {
        torch.linalg.inv: inv,
        torch.linalg.inv_ex: partial(_with_info, inv),
        **_function_and_method("inverse", inv),
    },
    "qr": {torch.linalg.qr: qr, **_function_and_method("qr", qr)},
    "lu_unpack": {torch.lu_unpack: lu_unpack},
    "solve": {torch.linalg.solve: solve, torch.linalg.solve_ex: partial(_with_info, solve)},
    "solve_triangular": {torch.linalg.solve_triangular: solve_triangular},
    "cholesky": {
        torch.linalg.cholesky: cholesky,
        torch.linalg.cholesky_ex: partial(_with_info, cholesky),
        **_function_and_method("cholesky", cholesky),
    },
    "det": {torch.linalg.det: det, **_function_and_method("det", det)},
    "slogdet": {torch.linalg.slogdet: slogdet, **_function_and_method("slogdet", slogdet)},
    "eigh": {torch.linalg.eigh: eigh},
    "svd": {torch.linalg.svd: svd},
    "lu": {torch.linalg.lu: lu},
    "fill_diagonal": {Tensor.fill_diagonal_: _fill_diagonal},
    **{
        kind: _function_and_method(kind, partial(_extreme if kind in ("max", "min") else reduction, kind))
        for kind in ("sum", "mean", "nansum", "nanmean", "max", "min", "amax", "amin", "prod", "logsumexp")
    },
    "frobenius_norm": {
        torch.linalg.norm: _linalg_norm,
        torch.linalg.vector_norm: _vector_norm,
        torch.linalg.matrix_norm: _matrix_norm,
        torch.frobenius_norm: partial(reduction, "frobenius_norm"),
        **_function_and_method("norm", _norm),
    },
}
SPELLINGS["logsumexp"][torch.special.logsumexp] = partial(reduction, "logsumexp")
