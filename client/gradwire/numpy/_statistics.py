"""Averages, spreads, quantiles and counts."""

import functools
import math
from typing import Any

import numpy as np

from gradwire._arguments import reduced_axes
from gradwire._trace.arrays.tracer import common_dtype, lift
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.dispatch.table import supports
from gradwire._trace.user_code.places import UnknownValueError, forget, untraceable
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._indexing import checked_index, scattered
from gradwire.numpy._numerics import between
from gradwire.numpy._reductions import count_of, reduce
from gradwire.numpy._shapes import broadcast, reshaped
from gradwire_proto.dtypes import FLOAT64, INT64, compute_dtype, real_dtype


def _squares(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


@supports("var")
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
) -> Any:
    x = inexact(lift(a, dtype and np.dtype(dtype)))
    count, ddof = count_of(x, axis), ddof or correction
    squares = _squares(x - reduce("mean", x, axis, True))
    # By way of a mean, since 16 bits cannot hold the count.
    return np.multiply(reduce("mean", squares, axis, keepdims), count / (count - ddof) if count > ddof else math.inf)


@supports("std")
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
) -> Any:
    """As a norm, which neither overflows nor hides its kink at zero."""
    x = inexact(lift(a, dtype and np.dtype(dtype)))
    count, ddof = count_of(x, axis), ddof or correction
    wide = lift(x, compute_dtype(x.dtype))  # 16 bits may hold the result, but not the norm
    norm = reduce("frobenius_norm", wide - reduce("mean", wide, axis, True), axis, keepdims)
    return lift(np.divide(norm, math.sqrt(max(count - ddof, 0))), real_dtype(x.dtype))


def _deviations(x: Any, axis: Any, ddof: float, keepdims: bool) -> tuple[Any, Any]:
    """From the mean, and zero in place of NaN. Also the degrees of freedom."""
    x = lift(x, compute_dtype(x.dtype))
    count = lift(np.sum(~np.isnan(x), axis, keepdims=keepdims), real_dtype(x.dtype)) - ddof
    return np.where(np.isnan(x), 0, x - np.nanmean(x, axis, keepdims=True)), np.where(count > 0, count, math.nan)


@supports("nanvar")
def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    x = inexact(lift(a, dtype and np.dtype(dtype)))
    deviations, count = _deviations(x, axis, ddof, keepdims)
    return lift(reduce("sum", _squares(deviations), axis, keepdims) / count, real_dtype(x.dtype))


@supports("nanstd")
def _nanstd(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    x = inexact(lift(a, dtype and np.dtype(dtype)))
    deviations, count = _deviations(x, axis, ddof, keepdims)
    return lift(reduce("frobenius_norm", deviations, axis, keepdims) / np.sqrt(count), real_dtype(x.dtype))


@supports("average")
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x = inexact(a)
    if weights is None:
        mean = reduce("mean", x, axis, keepdims)
        return (mean, broadcast(lift(count_of(x, axis), mean.dtype), mean.shape)) if returned else mean
    w = lift(weights, common_dtype(x, weights))
    if w.shape != x.shape:
        axes = [each % x.ndim for each in np.atleast_1d(range(x.ndim) if axis is None else axis)]
        if w.shape != tuple(x.shape[each] for each in axes):
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        w = np.moveaxis(reshaped(w, w.shape + (1,) * (x.ndim - w.ndim)), range(w.ndim), axes)
    total = reduce("sum", w, axis, keepdims)
    mean = reduce("sum", x * w, axis, keepdims) / total
    return (mean, broadcast(total, mean.shape)) if returned else mean


@supports("cov")
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Any:
    tables = [lift(each) for each in (m, y) if each is not None]
    x = np.concatenate([np.atleast_2d(each if rowvar or each.ndim < 2 else each.T) for each in tables])
    x, ddof = lift(x, compute_dtype(x.dtype, FLOAT64)), int(not bias) if ddof is None else ddof
    given = [lift(each, FLOAT64) for each in (fweights, aweights) if each is not None]
    weights = functools.reduce(np.multiply, given) if given else None
    mean, total = _average(x, 1, weights, returned=True, keepdims=True)
    if aweights is not None:
        ddof = ddof * np.sum(weights * lift(aweights)) / total[0, 0].real
    centred = x - mean
    scatter = centred @ (centred if weights is None else centred * weights).T.conj()
    return np.squeeze(scatter / np.maximum(total[0, 0].real - ddof, 0))


@supports("corrcoef")
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = _cov(x, y, rowvar)
    if not covariance.shape:
        return covariance / covariance
    spread = np.sqrt(np.diag(covariance).real)
    return covariance / spread[:, None] / spread


def _sorted_over(a: Any, axis: Any, keepdims: bool) -> Any:
    """The reduced axes become one last axis, which is sorted. With any NaN in it, it is all NaN."""
    x = inexact(a)
    axes = reduced_axes("quantile", x.shape, axis)
    kept = [1 if each in axes else dim for each, dim in enumerate(x.shape) if keepdims or each not in axes]
    ordered = np.sort(reshaped(np.moveaxis(x, axes, range(-len(axes), 0)), (*kept, count_of(x, axis))))
    return np.where(np.isnan(ordered[..., -1:]), math.nan, ordered)


@supports("median")
def _median(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    ordered = _sorted_over(a, axis, keepdims)
    n = ordered.shape[-1]
    return np.mean(ordered[..., (n - 1) // 2 : n // 2 + 1], -1)


@supports("quantile")
def _quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    ordered = np.moveaxis(_sorted_over(a, axis, keepdims), -1, 0)
    rounding: Any = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint, "linear": np.positive}.get(method)
    if rounding is None:
        raise untraceable(
            f"the quantile method {method!r} is not supported", "use 'linear', 'lower', 'higher' or 'nearest'"
        )
    n, position = len(ordered), rounding(lift(q, FLOAT64) * (len(ordered) - 1))
    # A q outside 0 to 1 gives an index that is out of range.
    below = lift(np.where((position < 0) | (position > n - 1), n, np.minimum(np.floor(position), max(n - 2, 0))), INT64)
    share = lift(position - below, common_dtype(ordered, q))
    low, high = ordered[below], ordered[np.minimum(below + 1, n - 1)]
    return between(low, high, reshaped(share, share.shape + (1,) * (ordered.ndim - 1)))


supports("percentile")(
    lambda a, q, axis=None, **options: _quantile(a, np.true_divide(q, 100) if np.ndim(q) else q / 100, axis, **options)
)


@supports("bincount")
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """Where the largest value cannot be had, `minlength` is the length, and a larger value is out of range."""
    bins = lift(x)
    if bins.ndim != 1 or bins.dtype.kind not in "biu":
        raise ValueError(f"bincount takes a vector of integers, and not {bins}")
    bins = lift(bins, INT64)
    try:
        length = max(int(concrete(np.max(bins, initial=-1))) + 1, minlength)
    except UnknownValueError as error:
        if not (length := minlength):
            raise
        forget(error)
    index = lift(checked_index(np.where(bins < 0, bins - length, bins), length))
    return scattered(broadcast(lift(1), bins.shape) if weights is None else lift(weights, FLOAT64), index, length)
