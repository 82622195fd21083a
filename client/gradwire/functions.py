"""What a loss may need and NumPy lacks. Each function takes plain arrays too, so the loss still runs by itself."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradwire._arguments import Diagonal
from gradwire._trace.arrays.tracer import has_tracer, lift, step, steps
from gradwire._trace.recorder.trace import current_trace
from gradwire.numpy import _linalg as linalg
from gradwire.numpy import _reductions as reductions
from gradwire.numpy._arithmetic import inexact
from gradwire_graph.ops.linalg import LuUnpack, SolveTriangular
from gradwire_graph.ops.shape_ops import FillDiagonal
from gradwire_proto.dtypes import EXACT, Array
from gradwire_proto.errors import InvalidArgumentError

__all__ = ["fill_diagonal", "logsumexp", "lu_unpack", "solve_triangular"]

_BLOCK = 64


def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Any:
    """As `scipy.linalg.solve_triangular`, with batches as in `numpy.linalg.solve`."""
    return _solve_triangular(_array(a), _array(b), trans, lower, unit_diagonal)


def _solve_triangular(a: Any, b: Any, trans: int | str, lower: bool, unit_diagonal: bool) -> Any:
    if trans not in (0, 1, 2, "N", "T", "C") or isinstance(trans, bool):
        raise InvalidArgumentError(f"solve_triangular: trans is {trans!r}; expected 'N', 'T' or 'C', or 0, 1 or 2")
    if a.ndim < 2 or b.ndim < 1 or not a.shape[-1] == a.shape[-2] == b.shape[-min(b.ndim, 2)]:
        raise InvalidArgumentError(
            f"solve_triangular: a has shape {a.shape} and b {b.shape}; expected (..., n, n), and (n,) or (..., n, k)"
        )
    if unit_diagonal:
        a = fill_diagonal(a, 1, batch_dims=a.ndim - 2)
    if trans not in (0, "N"):
        a, lower = np.swapaxes(np.conjugate(a) if trans in (2, "C") else a, -1, -2), not lower
    if _traced(a, b):
        return linalg.solved(SolveTriangular(bool(lower)), a, b)
    columns, order = b[:, None] if b.ndim == 1 else b, slice(None, None, -1 if lower else 1)
    x = _substitute(np.triu(a[..., order, order]), columns[..., order, :])[..., order, :]
    return x[..., 0] if b.ndim == 1 else x


def logsumexp(a: ArrayLike, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Any:
    """log(sum(exp(a))), without overflow, for real numbers."""
    if _traced(a):
        return reductions.reduce("logsumexp", inexact(a), axis, keepdims)
    x = np.asarray(a, float) if np.asarray(a).dtype in EXACT else np.asarray(a)
    peak = np.max(x, axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    with np.errstate(divide="ignore", over="ignore"):
        out = np.log(np.sum(np.exp(x - shift), axis, keepdims=True)) + shift
    return out if keepdims else np.squeeze(out, axis)[()]


def lu_unpack(lu: ArrayLike, pivots: ArrayLike | None = None) -> tuple[Any, ...]:
    """L and U, from the matrix that holds both. Given the pivots of `scipy.linalg.lu_factor`: P, L and U."""
    x = _array(lu)
    if x.ndim < 2:
        raise InvalidArgumentError(f"lu_unpack: lu has shape {x.shape}; expected a matrix or a batch of them")
    m, k = x.shape[-2], min(x.shape[-2:])
    if _traced(lu):
        triangles: Any = steps(LuUnpack(), inexact(x))
    else:
        triangles = np.tril(x[..., :k], -1) + np.eye(m, k, dtype=x.dtype), np.triu(x[..., :k, :])
    if pivots is None:
        return tuple(triangles)
    if (swaps := np.asarray(pivots)).shape != (*x.shape[:-2], k) or not ((swaps >= 0) & (swaps < m)).all():
        raise InvalidArgumentError(f"lu_unpack: expected pivots of shape {(*x.shape[:-2], k)}, from 0 to {m - 1}")
    order = np.broadcast_to(np.arange(m), (*x.shape[:-2], m)).copy()
    for *item, row in np.ndindex(swaps.shape):
        rows, other = order[*item], swaps[*item, row]
        rows[row], rows[other] = rows[other], rows[row]
    rows = lift(order) if _traced(lu) else order
    return (rows[..., None, :] == np.arange(m)[:, None]).astype(x.dtype), *triangles


def fill_diagonal(a: ArrayLike, val: ArrayLike, wrap: bool = False, *, offset: int = 0, batch_dims: int = 0) -> Any:
    """A copy of `a` with the scalar `val` on a diagonal. The options are those of `Client.fill_diagonal_grad`."""
    x = _array(a)
    if _array(val).shape:
        raise InvalidArgumentError(f"fill_diagonal: val has shape {_array(val).shape}; for a vector, add np.diag(val)")
    elements = Diagonal.checked(x.shape, offset, wrap, batch_dims)
    if _traced(a, val):
        return step(FillDiagonal(*elements), lift(x), lift(val, x.dtype))
    return np.where(elements.mask(x.shape), np.asarray(val).astype(x.dtype), x)


def _traced(*operands: Any) -> bool:
    return current_trace() is not None and has_tracer(operands)


def _array(operand: Any) -> Any:
    return lift(operand) if _traced(operand) else np.asarray(operand)


def _substitute(upper: Array, b: Array) -> Array:
    """By halves, so that the work is n² for each column. On a small triangle NumPy's solver swaps no rows."""
    if (n := upper.shape[-1]) <= _BLOCK:
        return np.linalg.solve(upper, b.reshape((1,) * (upper.ndim - b.ndim) + b.shape))
    top, bottom = slice(n // 2), slice(n // 2, n)
    last = _substitute(upper[..., bottom, bottom], b[..., bottom, :])
    first = _substitute(upper[..., top, top], b[..., top, :] - upper[..., top, bottom] @ last)
    return np.concatenate([first, last], axis=-2)
