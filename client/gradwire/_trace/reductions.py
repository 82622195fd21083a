"""Reductions."""

import functools
import math
from typing import Any

import numpy as np

from gradwire._arguments import reduced_axes
from gradwire._trace.places import untraceable
from gradwire._trace.shapes import reshaped
from gradwire._trace.tracer import Tracer, common_dtype, lift, sample, shared_dtype, step, supports
from gradwire_graph.ops import OPS
from gradwire_graph.ops.elementwise import LogAddExp
from gradwire_proto.dtypes import EXACT, FLOAT64, compute_dtype, real_dtype


def reduce(kind: str, x: Any, axis: Any, keepdims: bool) -> Tracer:
    axes = reduced_axes(kind, x.shape, axis)
    out = step(OPS[kind](axes), x)  # type: ignore[call-arg]
    return reshaped(out, tuple(1 if each in axes else dim for each, dim in enumerate(x.shape))) if keepdims else out


def inexact(a: Any) -> Tracer:
    x = lift(a)
    return lift(x, FLOAT64) if x.dtype in EXACT else x


def _total(kind: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    x = lift(a)
    if dtype is None and shared_dtype([x]) is not None:
        return reduce(kind, x, axis, keepdims)
    x = lift(x, getattr(np, kind)(sample(x), dtype=dtype).dtype)
    return reduce(kind.removeprefix("nan") if x.dtype in EXACT else kind, x, axis, keepdims)


def _extreme(kind: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return reduce(kind, lift(a), axis, keepdims)


for _kind in "sum", "mean", "nansum", "nanmean", "prod":
    supports(_kind)(functools.partial(_total, _kind))
for _kind in "max", "min", "amax", "amin":
    supports(_kind)(functools.partial(_extreme, _kind.removeprefix("a")))


@supports("var")
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
) -> Any:
    x = inexact(lift(a, dtype and np.dtype(dtype)))
    count, ddof = math.prod(x.shape[each] for each in reduced_axes("var", x.shape, axis)), ddof or correction
    deviation = np.subtract(x, reduce("mean", x, axis, True))
    squares = np.square(deviation.real) + np.square(deviation.imag) if x.dtype.kind == "c" else np.square(deviation)
    # By way of a mean, since 16 bits cannot hold the count.
    return np.multiply(reduce("mean", squares, axis, keepdims), count / (count - ddof) if count > ddof else math.inf)


@supports("std")
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
) -> Any:
    """As a norm, which neither overflows nor hides its kink at zero."""
    x = inexact(lift(a, dtype and np.dtype(dtype)))
    count, ddof = math.prod(x.shape[each] for each in reduced_axes("std", x.shape, axis)), ddof or correction
    wide = lift(x, compute_dtype(x.dtype))  # 16 bits may hold the result, but not the norm
    norm = reduce("frobenius_norm", np.subtract(wide, reduce("mean", wide, axis, True)), axis, keepdims)
    return lift(np.divide(norm, math.sqrt(max(count - ddof, 0))), real_dtype(x.dtype))


def _flat_at_zero(x: Any, power: float) -> Any:
    """x to a power, with a gradient of 0 at x = 0, as the norms have."""
    if power <= 0 or power >= 1:
        return x**power
    safe = np.where(x == 0, 1, x)
    return np.positive(np.where(x == 0, 0, np.sqrt(safe) if power == 0.5 else safe**power))


@supports("logaddexp")
def _logaddexp(x1: Any, x2: Any) -> Any:
    dtype = common_dtype(x1, x2)
    return step(LogAddExp(), inexact(lift(x1, dtype)), inexact(lift(x2, dtype)))


@supports("trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tracer:
    return _total("sum", np.diagonal(a, offset, axis1, axis2), -1, dtype)


supports("linalg.trace")(lambda x, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype))


@supports("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if ord in (2, None):
        return reduce("frobenius_norm", inexact(x), axis, keepdims)
    size = np.absolute(inexact(x))
    if ord in (0, 1):
        return reduce("sum", lift(size != 0, size.dtype) if ord == 0 else size, axis, keepdims)
    if ord in (math.inf, -math.inf):
        return reduce("max" if ord > 0 else "min", size, axis, keepdims)
    return _flat_at_zero(reduce("sum", _flat_at_zero(size, float(ord)), axis, keepdims), 1 / float(ord))


@supports("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = [*np.atleast_1d(range(x.ndim) if axis is None else axis)]
    if ord is None or len(axes) == 1 or (ord in ("fro", "f") and len(axes) == 2):
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord if len(axes) == 1 else 2)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise untraceable(f"the norm of order {ord!r} over {len(axes)} axes is not supported", "use 'fro', 1 or inf")
    sums = reduce("sum", np.absolute(inexact(x)), axes[abs(ord) != 1], True)
    return reduce("max" if ord > 0 else "min", sums, axes, keepdims)


supports("linalg.matrix_norm")(lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims))
