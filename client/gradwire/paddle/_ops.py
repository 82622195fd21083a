"""The ops by name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from gradwire._adapters import parameters
from gradwire._adapters.remote import Fallback, Remote
from gradwire._adapters.rules import Rule
from gradwire._client import Client
from gradwire.paddle._autograd import apply
from gradwire_proto.errors import InvalidArgumentError

Axis = int | Sequence[int] | None


class Ops:
    """Paddle's ops, with their gradients computed by the server of `client`.

    With `fallback="local"`, Paddle's own gradients stand in while no server is reachable.
    """

    def __init__(self, client: Client, fallback: Fallback = None) -> None:
        self._remote = Remote(client, fallback)

    def inv(self, x: Tensor) -> Tensor:
        """As `paddle.linalg.inv`."""
        return self._apply(Rule.of("inverse_grad"), paddle.linalg.inv, x)

    def qr(self, x: Tensor, mode: str = "reduced") -> Any:
        """As `paddle.linalg.qr`, and differentiable in every mode."""
        forward: Any = functools.partial(paddle.linalg.qr, mode=mode)
        if mode != "r":
            return apply(self._remote, Rule.of("qr_grad"), forward, x)
        # Mode "r" has no gradient in Paddle to fall back on.
        return self.qr(x)[1] if self._remote.fallback else self._apply(Rule.of("qr_grad", without="q"), forward, x)

    def lu_unpack(
        self, x: Tensor, y: Tensor, unpack_ludata: bool = True, unpack_pivots: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `paddle.linalg.lu_unpack`."""
        p, lower, upper = paddle.linalg.lu_unpack(x.detach(), y, False, unpack_pivots)
        if unpack_ludata:
            rule = Rule.of("lu_unpack_grad")
            lower, upper = apply(self._remote, rule, lambda x: paddle.linalg.lu_unpack(x, y)[1:], x)
        return p, lower, upper

    def solve(self, x: Tensor, y: Tensor, left: bool = True) -> Tensor:
        """As `paddle.linalg.solve`."""
        if not left:
            return paddle.matrix_transpose(self.solve(x.mT, y.mT))
        if y.ndim == 1 or y.shape == x.shape[:-1]:
            return self.solve(x, y.unsqueeze(-1)).squeeze(-1)
        return self._solve(Rule.of("solve_grad"), paddle.linalg.solve, x, y)

    def triangular_solve(
        self, x: Tensor, y: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
    ) -> Tensor:
        """As `paddle.linalg.triangular_solve`."""
        if unitriangular:
            x = paddle.where(paddle.eye(x.shape[-1]).astype("bool").expand(x.shape), paddle.ones_like(x), x)
        if transpose:
            x, upper = x.mT, not upper
        forward = functools.partial(paddle.linalg.triangular_solve, upper=upper)
        return self._solve(Rule.of("solve_triangular_grad", lower=not upper), forward, x, y)

    solve_triangular = triangular_solve

    def cholesky(self, x: Tensor, upper: bool = False) -> Tensor:
        """As `paddle.linalg.cholesky`."""
        return self.cholesky(x.mT).mT if upper else self._apply(Rule.of("cholesky_grad"), paddle.linalg.cholesky, x)

    def det(self, x: Tensor) -> Tensor:
        """As `paddle.linalg.det`."""
        return self._apply(Rule.of("det_grad"), paddle.linalg.det, x)

    def slogdet(self, x: Tensor) -> Tensor:
        """As `paddle.linalg.slogdet`: the sign and the logarithm, stacked."""
        return paddle.stack(apply(self._remote, Rule.of("slogdet_grad"), lambda x: list(paddle.linalg.slogdet(x)), x))

    def eigh(self, x: Tensor, UPLO: str = "L") -> tuple[Tensor, ...]:
        """As `paddle.linalg.eigh`."""
        return apply(self._remote, Rule.of("eigh_grad"), lambda x: paddle.linalg.eigh(x, UPLO), x)  # type: ignore[arg-type]

    def svd(self, x: Tensor, full_matrices: bool = False) -> tuple[Tensor, ...]:
        """As `paddle.linalg.svd`."""
        return apply(self._remote, Rule.of("svd_grad"), lambda x: paddle.linalg.svd(x, full_matrices), x)

    def lu(self, x: Tensor) -> tuple[Tensor, ...]:
        """P, L and U, as `paddle.linalg.lu_unpack(*paddle.linalg.lu(x))` gives them."""
        return apply(self._remote, Rule.of("lu_grad"), lambda x: paddle.linalg.lu_unpack(*paddle.linalg.lu(x)), x)

    def fill_diagonal(
        self, x: Tensor, value: complex | Tensor, offset: int = 0, wrap: bool = False, *, batch_dims: int = 0
    ) -> Tensor:
        """As `Tensor.fill_diagonal_`, but on a copy. The options are those of `Client.fill_diagonal_grad`."""
        rule, elements = parameters.diagonal(x.shape, offset, wrap, batch_dims)
        if isinstance(value, Tensor) and value.size != 1:
            raise InvalidArgumentError(f"fill_diagonal: value has shape {tuple(value.shape)}; expected one number")
        mask = paddle.to_tensor(elements, place=x.place)
        constant = paddle.full([], 0 if isinstance(value, Tensor) else value, x.dtype)
        out = self._apply(rule, lambda x: paddle.masked_fill(x, mask, constant), x)
        # A value that is a tensor may need a gradient too.
        return paddle.where(mask, value.astype(x.dtype), out) if isinstance(value, Tensor) else out

    def sum(self, x: Tensor, axis: Axis = None, dtype: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduce("sum", paddle.sum, x, axis, keepdim, dtype)

    def nansum(self, x: Tensor, axis: Axis = None, dtype: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduce("nansum", paddle.nansum, x, axis, keepdim, dtype)

    def mean(self, x: Tensor, axis: Axis = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        return self._reduce("mean", paddle.mean, x, axis, keepdim, dtype)

    def nanmean(self, x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
        return self._reduce("nanmean", paddle.nanmean, x, axis, keepdim)

    def prod(self, x: Tensor, axis: Axis = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return self._reduce("prod", paddle.prod, x, axis, keepdim, dtype)

    def frobenius_norm(self, x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
        return self._reduce("frobenius_norm", paddle.linalg.vector_norm, x, axis, keepdim)

    def logsumexp(self, x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
        return self._reduce("logsumexp", paddle.logsumexp, x, axis, keepdim)

    def amax(self, x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amax", paddle.amax, x, axis, keepdim)

    def amin(self, x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amin", paddle.amin, x, axis, keepdim)

    max = amax
    min = amin

    def _solve(self, rule: Rule, solve: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
        batch = np.broadcast_shapes(tuple(x.shape[:-2]), tuple(y.shape[:-2]))
        x, y = (each if tuple(each.shape[:-2]) == batch else each.expand([*batch, -1, -1]) for each in (x, y))
        return apply(self._remote, rule, lambda x, y: [solve(x, y)], x, y)[0]

    def _reduce(
        self, kind: str, reduce: Callable[..., Tensor], x: Tensor, axis: Axis, keepdim: bool, dtype: Any = None
    ) -> Tensor:
        axes = parameters.torch_axes(kind, x.shape, axis)
        rule = Rule.of("reduce_grad", kind=kind, axes=axes)
        forward = functools.partial(reduce, axis=list(axes) or None, keepdim=keepdim)
        if dtype is None:
            return self._apply(rule, forward, x)
        cast = x.astype(dtype)
        # A cast to integers would come before the NaNs are dropped, and there is no gradient to ask for.
        inexact = cast.is_floating_point() or cast.is_complex()
        return self._apply(rule, forward, cast) if inexact else forward(x, dtype=dtype)

    def _apply(self, rule: Rule, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return apply(self._remote, rule, lambda x: [forward(x)], x)[0]
