"""Factorisations, solves and norms."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradwire._arguments import reduced_axes
from gradwire._trace.arrays.tracer import common_dtype, lift, step, steps
from gradwire._trace.dispatch.table import supports
from gradwire._trace.user_code.places import invalid_in_numpy, untraceable
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._reductions import count_of, reduce
from gradwire.numpy._shapes import broadcast, flat, reshaped, with_common_batch
from gradwire_graph.graph import Op
from gradwire_graph.ops.decompositions import FromLower
from gradwire_graph.ops.linalg import Cholesky, Det, Inverse, Qr, Slogdet, Solve
from gradwire_graph.ops.powers import PowerNorm


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


supports("linalg.inv")(lambda a: step(Inverse(), inexact(a)))
supports("linalg.det")(lambda a: step(Det(), inexact(a)))
supports("linalg.slogdet")(lambda a: SlogdetResult(*steps(Slogdet(), inexact(a))))


@supports("linalg.cholesky")
def cholesky(a: Any, *, upper: bool = False) -> Any:
    return cholesky(inexact(a).mT.conj()).mT.conj() if upper else step(Cholesky(), step(FromLower(), inexact(a)))


@supports("linalg.qr")
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise untraceable(f"qr's mode {mode!r} is not supported", "use 'reduced', 'complete' or 'r'")
    factors = QRResult(*steps(Qr(complete=mode == "complete"), inexact(a)))
    return factors.R if mode == "r" else factors


def solved(op: Op, a: Any, b: Any) -> Any:
    """As in NumPy 2, b is a vector only if it has one dimension."""
    a, b = inexact(a), inexact(b)
    a, b = (lift(each, common_dtype(a, b)) for each in (a, b))
    if b.ndim == 1:
        return solved(op, a, b[:, None])[..., 0]
    return step(op, *with_common_batch(a, b))


supports("linalg.solve")(lambda a, b: solved(Solve(), a, b))


@supports("linalg.tensorsolve")
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = lift(a) if axes is None else np.moveaxis(lift(a), axes, range(-len(axes), 0)), lift(b)
    return reshaped(solved(Solve(), reshaped(a, (b.size, math.prod(a.shape[b.ndim :]))), flat(b)), a.shape[b.ndim :])


@supports("linalg.tensorinv")
def _tensorinv(a: Any, ind: int = 2) -> Any:
    before, after = (x := lift(a)).shape[:ind], x.shape[ind:]
    return reshaped(np.linalg.inv(reshaped(x, (math.prod(before), math.prod(after)))), after + before)


@supports("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if ord in (2, None):
        return reduce("frobenius_norm", inexact(x), axis, keepdims)
    size = np.absolute(inexact(x))
    if ord in (0, 1):
        return reduce("sum", lift(size != 0, size.dtype) if ord == 0 else size, axis, keepdims)
    kind = "max" if ord > 0 else "min"
    if not count_of(size, axis) and ord != -math.inf:
        return reduce("sum", size, axis, keepdims) + (0 if ord > 0 else math.inf)
    if ord in (math.inf, -math.inf):
        return reduce(kind, size, axis, keepdims)
    axes = reduced_axes("norm", size.shape, axis)
    rows = reshaped(
        np.moveaxis(size, axes, range(-len(axes), 0)),
        (*reduce("sum", size, axes, keepdims).shape, count_of(size, axes)),
    )
    return step(PowerNorm(), rows, broadcast(lift(float(ord), size.dtype), rows.shape[:-1]))


@supports("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = inexact(x)
    axes = [*np.atleast_1d(range(x.ndim) if axis is None else axis)]
    if ord is None or len(axes) == 1 or (ord in ("fro", "f") and len(axes) == 2):
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord if len(axes) == 1 else 2)
    if len(axes) != 2 or ord not in (1, -1, 2, -2, "nuc", math.inf, -math.inf):
        raise invalid_in_numpy(f"norm: there is no norm of order {ord!r} over {len(axes)} axes")
    if ord in (2, -2, "nuc"):
        values = np.linalg.svd(np.moveaxis(x, axes, (-2, -1)), compute_uv=False)
        norm = reduce("sum" if ord == "nuc" else "max" if ord > 0 else "min", values, -1, False)
        return np.expand_dims(norm, tuple(axes)) if keepdims else norm
    sums = reduce("sum", np.absolute(x), axes[abs(ord) != 1], True)
    return reduce("min" if ord < 0 else "max" if count_of(sums, axes) else "sum", sums, axes, keepdims)


supports("linalg.matrix_norm")(lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims))


@supports("linalg.cond")
def _cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        return _norm(x, p or 2, (-2, -1)) / _norm(x, -(p or 2), (-2, -1))
    return _norm(x, p, (-2, -1)) * _norm(np.linalg.inv(lift(x)), p, (-2, -1))
