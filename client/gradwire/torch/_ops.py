"""The ops by name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire._adapters import parameters
from gradwire._adapters.remote import Fallback, Remote
from gradwire._client import Client
from gradwire.torch import _spellings
from gradwire.torch._autograd import attach
from gradwire.torch._remote import uncompiled

Dim = int | Sequence[int] | None
DType = torch.dtype | None


class Ops:
    """PyTorch's ops, with their gradients computed by the server of `client`.

    With `fallback="local"`, PyTorch's own gradients stand in while no server is reachable.
    """

    def __init__(self, client: Client, fallback: Fallback = None) -> None:
        self._remote = Remote(client, fallback)

    @uncompiled
    def inv(self, A: Tensor) -> Tensor:
        """As `torch.linalg.inv`."""
        return _spellings.inv(self._remote, torch.linalg.inv(A), A)

    @uncompiled
    def qr(self, A: Tensor, mode: str = "reduced") -> Any:
        """As `torch.linalg.qr`, and differentiable in every mode."""
        return _spellings.qr(self._remote, torch.linalg.qr(A, mode), A)

    @uncompiled
    def lu_unpack(
        self, LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
    ) -> Any:
        """As `torch.lu_unpack`."""
        result = torch.lu_unpack(LU_data, LU_pivots, unpack_data, unpack_pivots)
        return _spellings.lu_unpack(self._remote, result, LU_data)

    @uncompiled
    def solve(self, A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
        """As `torch.linalg.solve`."""
        return _spellings.solve(self._remote, torch.linalg.solve(A, B, left=left), A, B, left=left)

    @uncompiled
    def solve_triangular(
        self, A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
    ) -> Tensor:
        """As `torch.linalg.solve_triangular`."""
        options = {"upper": upper, "left": left, "unitriangular": unitriangular}
        return _spellings.solve_triangular(
            self._remote, torch.linalg.solve_triangular(A, B, **options), A, B, **options
        )

    @uncompiled
    def cholesky(self, A: Tensor, *, upper: bool = False) -> Tensor:
        """As `torch.linalg.cholesky`."""
        return _spellings.cholesky(self._remote, torch.linalg.cholesky(A, upper=upper), A, upper)

    @uncompiled
    def det(self, A: Tensor) -> Tensor:
        """As `torch.linalg.det`."""
        return _spellings.det(self._remote, torch.linalg.det(A), A)

    @uncompiled
    def slogdet(self, A: Tensor) -> Any:
        """As `torch.linalg.slogdet`."""
        return _spellings.slogdet(self._remote, torch.linalg.slogdet(A), A)

    @uncompiled
    def eigh(self, A: Tensor, UPLO: str = "L") -> Any:
        """As `torch.linalg.eigh`."""
        return _spellings.eigh(self._remote, torch.linalg.eigh(A, UPLO), A)

    @uncompiled
    def svd(self, A: Tensor, full_matrices: bool = True) -> Any:
        """As `torch.linalg.svd`, and differentiable in the extra columns of full matrices too."""
        return _spellings.svd(self._remote, torch.linalg.svd(A, full_matrices), A)

    @uncompiled
    def lu(self, A: Tensor) -> Any:
        """As `torch.linalg.lu`."""
        return _spellings.lu(self._remote, torch.linalg.lu(A), A)

    @uncompiled
    def fill_diagonal(
        self, input: Tensor, fill_value: complex | Tensor, wrap: bool = False, *, offset: int = 0, batch_dims: int = 0
    ) -> Tensor:
        """As `Tensor.fill_diagonal_`, but on a copy. The options are those of `Client.fill_diagonal_grad`."""
        rule, elements = parameters.diagonal(input.shape, offset, wrap, batch_dims)
        mask = torch.from_numpy(elements).to(input.device)
        (out,) = attach(self._remote, rule, [input], [input.masked_fill(mask, _constant(fill_value))])
        # A value that is a tensor may need a gradient too.
        return out.masked_fill(mask, fill_value) if isinstance(fill_value, Tensor) else out

    def sum(self, input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
        return self._reduce("sum", torch.sum, input, dim, keepdim, dtype=dtype)

    def mean(self, input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
        return self._reduce("mean", torch.mean, input, dim, keepdim, dtype=dtype)

    def nansum(self, input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
        return self._reduce("nansum", torch.nansum, input, dim, keepdim, dtype=dtype)

    def nanmean(self, input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
        return self._reduce("nanmean", torch.nanmean, input, dim, keepdim, dtype=dtype)

    def prod(self, input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
        return self._reduce("prod", _prod, input, dim, keepdim, dtype=dtype)

    def frobenius_norm(self, input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
        return self._reduce("frobenius_norm", torch.linalg.vector_norm, input, dim, keepdim, dtype=dtype)

    def logsumexp(self, input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self._reduce("logsumexp", torch.logsumexp, input, dim, keepdim)

    def amax(self, input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amax", torch.amax, input, dim, keepdim)

    def amin(self, input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amin", torch.amin, input, dim, keepdim)

    def max(self, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """With a `dim` this is `torch.max` itself, whose gradient goes to the index that it returns."""
        return self._reduce("max", torch.amax, input, None, keepdim) if dim is None else input.max(dim, keepdim)

    def min(self, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """With a `dim` this is `torch.min` itself, whose gradient goes to the index that it returns."""
        return self._reduce("min", torch.amin, input, None, keepdim) if dim is None else input.min(dim, keepdim)

    @uncompiled
    def _reduce(
        self, kind: str, forward: Callable[..., Tensor], x: Tensor, dim: Dim, keepdim: bool, **options: DType
    ) -> Tensor:
        axes = parameters.torch_axes(kind, x.shape, dim)
        out = forward(x, dim=axes or (0,), keepdim=keepdim, **options)
        return _spellings.reduction(kind, self._remote, out, x, dim, keepdim, **options)


def _constant(value: complex | Tensor) -> Any:
    return 0 if isinstance(value, Tensor) else value


def _prod(x: Tensor, dim: tuple[int, ...], keepdim: bool, dtype: DType) -> Tensor:
    """PyTorch's takes one dimension, or all."""
    if len(dim) == 1:
        return x.prod(dim[0], keepdim, dtype=dtype)
    out = x.movedim(dim, tuple(range(-len(dim), 0))).flatten(-len(dim)).prod(-1, dtype=dtype)
    return out.reshape([1 if axis in dim else size for axis, size in enumerate(x.shape)]) if keepdim else out
