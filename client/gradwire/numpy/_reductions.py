"""Reductions and running totals, and those methods of ufuncs."""

import functools
import math
from typing import Any

import numpy as np

from gradwire._arguments import reduced_axes
from gradwire._trace.arrays.tracer import lift, sample, shared_dtype, step
from gradwire._trace.dispatch.table import supports
from gradwire._trace.user_code.places import untraceable
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._shapes import broadcast, last, reshaped
from gradwire_graph.ops import OPS
from gradwire_proto.dtypes import BOOL, EXACT, INT64


def reduce(kind: str, x: Any, axis: Any, keepdims: bool) -> Any:
    axes = reduced_axes(kind, x.shape, axis)
    out = step(OPS[kind](axes), x)  # type: ignore[call-arg]
    return reshaped(out, tuple(1 if each in axes else dim for each, dim in enumerate(x.shape))) if keepdims else out


def count_of(x: Any, axis: Any) -> int:
    """How many elements go into each of a reduction's."""
    return math.prod(x.shape[each] for each in reduced_axes("a reduction", x.shape, axis))


def _total(
    kind: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = lift(a)
    if dtype is not None or shared_dtype([x]) is None:
        x = lift(x, getattr(np, kind)(sample(x), dtype=dtype).dtype)
    kind = kind.removeprefix("nan") if x.dtype in EXACT else kind
    if where is not True and kind.endswith("mean"):
        counted = broadcast(lift(where, BOOL), x.shape)
        counted = counted & ~np.isnan(x) if kind == "nanmean" else counted
        return lift(
            _total("sum", x, axis, keepdims=keepdims, where=counted) / _total("sum", counted, axis, keepdims=keepdims),
            x.dtype,
        )
    if where is not True:
        x = np.where(lift(where), x, lift(int(kind == "prod"), x.dtype))
    total = reduce(kind, x, axis, keepdims)
    return total if initial is None else (np.multiply if kind == "prod" else np.add)(total, lift(initial, x.dtype))


def _extreme(
    kind: str, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    x = lift(a)
    if initial is None:
        if where is not True:
            raise ValueError(f"{kind} has no identity, so to use a where mask one has to specify 'initial'")
        return reduce(kind, x, axis, keepdims)
    start = lift(initial, x.dtype)
    if not count_of(x, axis):
        return broadcast(start, reduce("sum", x, axis, keepdims).shape)
    extreme = reduce(kind, x if where is True else np.where(lift(where), x, start), axis, keepdims)
    return np.maximum(extreme, start) if kind == "max" else np.minimum(extreme, start)


def _ignoring_nan(kind: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if (x := lift(a)).dtype in EXACT:
        return reduce(kind, x, axis, keepdims)
    extreme = reduce(kind, np.where(np.isnan(x), -math.inf if kind == "max" else math.inf, x), axis, keepdims)
    return np.where(_logical("prod", np.isnan(x), axis, keepdims=keepdims), math.nan, extreme)


def _logical(kind: str, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    truth = lift(a, BOOL)
    return reduce(kind, truth if where is True else np.where(lift(where), truth, kind == "prod"), axis, keepdims)


for _kind in "sum", "mean", "nansum", "nanmean", "prod":
    supports(_kind)(functools.partial(_total, _kind))
for _kind in "max", "min":
    supports(_kind, f"a{_kind}")(functools.partial(_extreme, _kind))
    supports(f"nan{_kind}")(functools.partial(_ignoring_nan, _kind))
supports("any")(functools.partial(_logical, "sum"))
supports("all")(functools.partial(_logical, "prod"))
supports("nanprod")(lambda a, *args, **options: _total("prod", np.where(np.isnan(a), 1, a), *args, **options))
supports("ptp")(
    lambda a, axis=None, *, keepdims=False: (
        _extreme("max", a, axis, keepdims=keepdims) - _extreme("min", a, axis, keepdims=keepdims)
    )
)
supports("count_nonzero")(
    lambda a, axis=None, *, keepdims=False: reduce("sum", lift(lift(a, BOOL), INT64), axis, keepdims)
)


@supports("trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return _total("sum", np.diagonal(lift(a), offset, axis1, axis2), -1, dtype)


supports("linalg.trace")(lambda x, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype))


def _running(kind: str, a: Any, axis: Any = None, dtype: Any = None, *, include_initial: bool = False) -> Any:
    x = last(a, axis)
    x = lift(x, np.cumsum(sample(x), dtype=dtype).dtype)
    totals = step(OPS[kind](), x)
    if include_initial:
        totals = np.pad(totals, [(0, 0)] * (x.ndim - 1) + [(1, 0)], constant_values=int(kind == "cumprod"))
    return totals if axis is None else np.moveaxis(totals, -1, axis)


supports("cumsum", "cumulative_sum")(functools.partial(_running, "cumsum"))
supports("cumprod", "cumulative_prod")(functools.partial(_running, "cumprod"))
supports("nancumsum")(lambda a, axis=None, dtype=None: _running("cumsum", np.where(np.isnan(a), 0, a), axis, dtype))

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
    np.logaddexp: lambda x, axis, keepdims=False: reduce("logsumexp", inexact(x), axis, keepdims),
    np.hypot: lambda x, axis, keepdims=False: reduce("frobenius_norm", inexact(x), axis, keepdims),
}


def ufunc_reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, **options: Any) -> Any:
    _check_associative(ufunc, "reduce")
    return _REDUCTIONS[ufunc](lift(array), axis, **{key: value for key, value in options.items() if value is not None})


def ufunc_accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    """Each round combines every element with the one twice as far back as in the last."""
    if ufunc in (np.add, np.multiply):
        return _running("cumsum" if ufunc is np.add else "cumprod", array, axis, dtype)
    _check_associative(ufunc, "accumulate")
    x, reach = last(array, axis), 1
    x = lift(x, ufunc.accumulate(sample(x), dtype=dtype).dtype)
    while reach < x.shape[-1]:
        x, reach = np.concatenate([x[..., :reach], ufunc(x[..., :-reach], x[..., reach:])], -1), 2 * reach
    return np.moveaxis(x, -1, axis)


def _check_associative(ufunc: np.ufunc, method: str) -> None:
    if ufunc not in _REDUCTIONS:
        raise untraceable(f"np.{ufunc.__name__}.{method} is not supported", "use gradwire.scan")
