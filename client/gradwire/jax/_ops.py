"""The ops by name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gradwire._adapters import parameters
from gradwire._adapters.remote import Fallback, Remote
from gradwire._adapters.rules import Rule
from gradwire._arguments import reduced_axes
from gradwire._client import Client
from gradwire.jax._autodiff import apply
from gradwire_proto.errors import InvalidArgumentError

Axis = int | Sequence[int] | None


class QRResult(NamedTuple):
    Q: Array
    R: Array


class LUResult(NamedTuple):
    P: Array
    L: Array
    U: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class Ops:
    """JAX's ops, with their gradients computed by the server of `client`.

    With `fallback="local"`, JAX's own gradients stand in while no server is reachable.
    """

    def __init__(self, client: Client, fallback: Fallback = None) -> None:
        self._remote = Remote(client, fallback)

    def inv(self, a: ArrayLike) -> Array:
        """As `jax.numpy.linalg.inv`."""
        return self._apply(Rule.of("inverse_grad"), jnp.linalg.inv, a)

    def qr(self, a: ArrayLike, mode: str = "reduced") -> Any:
        """As `jax.numpy.linalg.qr`, in the modes "reduced", "complete" and "r"."""
        forward = functools.partial(jnp.linalg.qr, mode=mode)
        if mode == "r":
            return self._apply(Rule.of("qr_grad", without="q"), forward, a)
        if mode not in ("reduced", "complete", "full"):
            raise InvalidArgumentError(f"qr: mode is {mode!r}; expected 'reduced', 'complete' or 'r'")
        return QRResult(*apply(self._remote, Rule.of("qr_grad"), forward, jnp.asarray(a)))

    def lu_unpack(self, lu: ArrayLike, pivots: ArrayLike) -> LUResult:
        """P, L and U with a = P @ L @ U, from what `jax.scipy.linalg.lu_factor(a)` returns. Pivots count from 0."""
        lu, pivots = jnp.asarray(lu), jnp.asarray(pivots)
        if lu.ndim < 2 or pivots.shape != (*lu.shape[:-2], min(lu.shape[-2:])):
            raise InvalidArgumentError(
                f"lu_unpack: lu has shape {lu.shape} and pivots {pivots.shape}; "
                "expected (..., m, n) and (..., min(m, n))"
            )
        m = lu.shape[-2]
        rows = jax.lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32), m)
        p = jax.nn.one_hot(rows, m, dtype=lu.dtype).mT
        return LUResult(p, *apply(self._remote, Rule.of("lu_unpack_grad"), _triangles, lu))

    def solve(self, a: ArrayLike, b: ArrayLike) -> Array:
        """As `jax.numpy.linalg.solve`."""
        return self._solve(Rule.of("solve_grad"), jnp.linalg.solve, a, b)

    def solve_triangular(
        self, a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
    ) -> Array:
        """As `jax.scipy.linalg.solve_triangular`."""
        a, b = jnp.asarray(a), jnp.asarray(b)
        if trans not in (0, 1, 2, "N", "T", "C"):
            raise InvalidArgumentError(f"solve_triangular: trans is {trans!r}; expected 'N', 'T' or 'C', or 0, 1 or 2")
        if unit_diagonal:
            a = jnp.where(jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=bool), a.shape), 1, a)
        if trans not in (0, "N"):
            a, lower = (a.conj() if trans in (2, "C") else a).mT, not lower
        forward = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=lower)
        rule = Rule.of("solve_triangular_grad", lower=bool(lower))
        if b.shape == a.shape[:-1]:
            return self._solve(rule, forward, a, b[..., None])[..., 0]
        return self._solve(rule, forward, a, b)

    def cholesky(self, a: ArrayLike, *, upper: bool = False) -> Array:
        """As `jax.numpy.linalg.cholesky`."""
        lower = self._apply(Rule.of("cholesky_grad"), jnp.linalg.cholesky, a)
        return lower.mT.conj() if upper else lower

    def det(self, a: ArrayLike) -> Array:
        """As `jax.numpy.linalg.det`."""
        return self._apply(Rule.of("det_grad"), jnp.linalg.det, a)

    def slogdet(self, a: ArrayLike) -> SlogdetResult:
        """As `jax.numpy.linalg.slogdet`."""
        return SlogdetResult(*apply(self._remote, Rule.of("slogdet_grad"), jnp.linalg.slogdet, jnp.asarray(a)))

    def eigh(self, a: ArrayLike) -> EighResult:
        """As `jax.numpy.linalg.eigh`."""
        return EighResult(*apply(self._remote, Rule.of("eigh_grad"), jnp.linalg.eigh, jnp.asarray(a)))

    def svd(self, a: ArrayLike, full_matrices: bool = True) -> SVDResult:
        """As `jax.numpy.linalg.svd`, and differentiable with full matrices too."""
        forward = functools.partial(jnp.linalg.svd, full_matrices=full_matrices)
        return SVDResult(*apply(self._remote, Rule.of("svd_grad"), forward, jnp.asarray(a)))

    def lu(self, a: ArrayLike) -> LUResult:
        """As `jax.scipy.linalg.lu`, for a matrix or a batch of them."""
        return LUResult(*apply(self._remote, Rule.of("lu_grad"), _lu, jnp.asarray(a)))

    def fill_diagonal(
        self, a: ArrayLike, val: ArrayLike, wrap: bool = False, *, offset: int = 0, batch_dims: int = 0
    ) -> Array:
        """As `jax.numpy.fill_diagonal`. The options are those of `Client.fill_diagonal_grad`."""
        rule, mask = parameters.diagonal(jnp.shape(a), offset, wrap, batch_dims)
        out = self._apply(rule, lambda a: jnp.where(mask, jnp.zeros((), a.dtype), a), a)
        # The values go in apart, since they may be traced too.
        elements = np.nonzero(mask)
        return out.at[(..., *elements)].set(jnp.resize(jnp.asarray(val).astype(out.dtype), elements[0].shape))

    def sum(self, a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
        return self._reduce("sum", jnp.sum, a, axis, keepdims, dtype=dtype)

    def mean(self, a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
        return self._reduce("mean", jnp.mean, a, axis, keepdims, dtype=dtype)

    def nansum(
        self, a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Array:
        return self._reduce("nansum", jnp.nansum, a, axis, keepdims, dtype=dtype)

    def nanmean(
        self, a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Array:
        return self._reduce("nanmean", jnp.nanmean, a, axis, keepdims, dtype=dtype)

    def prod(self, a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
        return self._reduce("prod", jnp.prod, a, axis, keepdims, dtype=dtype)

    def frobenius_norm(self, a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
        return self._reduce("frobenius_norm", jnp.linalg.vector_norm, a, axis, keepdims)

    def logsumexp(self, a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
        return self._reduce("logsumexp", jax.nn.logsumexp, a, axis, keepdims)

    def amax(self, a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
        return self._reduce("amax", jnp.amax, a, axis, keepdims)

    def amin(self, a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
        return self._reduce("amin", jnp.amin, a, axis, keepdims)

    max = amax
    min = amin

    def _solve(self, rule: Rule, solve: Callable[..., Array], a: ArrayLike, b: ArrayLike) -> Array:
        dtype = jnp.result_type(a, b, 1.0)
        a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
        if b.ndim == 1:
            return self._solve(rule, solve, a, b[:, None])[..., 0]
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(each, batch + each.shape[-2:]) for each in (a, b))
        return apply(self._remote, rule, lambda a, b: [solve(a, b)], a, b)[0]

    def _reduce(
        self, kind: str, reduce: Callable[..., Array], a: ArrayLike, axis: Axis, keepdims: bool, dtype: Any = None
    ) -> Array:
        axes = reduced_axes(kind, jnp.shape(a), axis)
        rule = Rule.of("reduce_grad", kind=kind, axes=axes)
        forward = functools.partial(reduce, axis=axes, keepdims=keepdims)
        if dtype is None:
            return self._apply(rule, forward, a)
        forward = functools.partial(forward, dtype=dtype)
        # A cast to integers would come before the NaNs are dropped, and there is no gradient to ask for.
        return self._apply(rule, forward, jnp.asarray(a, dtype)) if jnp.issubdtype(dtype, jnp.inexact) else forward(a)

    def _apply(self, rule: Rule, forward: Callable[[Array], Any], a: ArrayLike) -> Array:
        return apply(self._remote, rule, lambda a: [forward(a)], jnp.asarray(a))[0]


def _lu(a: Array) -> tuple[Array, ...]:
    packed, _, rows = jax.lax.linalg.lu(a)
    return jax.nn.one_hot(rows, a.shape[-2], dtype=a.dtype).mT, *_triangles(packed)


def _triangles(lu: Array) -> tuple[Array, Array]:
    m, k = lu.shape[-2], min(lu.shape[-2:])
    return jnp.tril(lu[..., :k], -1) + jnp.eye(m, k, dtype=lu.dtype), jnp.triu(lu[..., :k, :])
