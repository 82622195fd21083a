"""`scipy.spatial.distance`. A distance of zero has a gradient of zero."""

import math
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import lift
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.user_code.places import untraceable
from gradwire.scipy._mirror import fallback, mirrors
from gradwire_proto.dtypes import FLOAT64

__getattr__ = fallback("spatial.distance")
_mirror = mirrors("spatial.distance")
_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": math.inf}
_METRICS = [*_ORDERS, "sqeuclidean", "minkowski", "seuclidean", "mahalanobis", "cosine", "correlation"]


@_mirror
def cdist(
    XA: Any, XB: Any, metric: str = "euclidean", *, p: float = 2, w: Any = None, V: Any = None, VI: Any = None
) -> Any:
    a, b = _points(XA), _points(XB)
    if a.shape[1] != b.shape[1]:
        raise ValueError("XA and XB must have the same number of columns (i.e. feature dimension.)")
    return _between(a[:, None], b, np.concatenate([a, b]), metric, p, w, V, VI)


@_mirror
def pdist(X: Any, metric: str = "euclidean", *, p: float = 2, w: Any = None, V: Any = None, VI: Any = None) -> Any:
    x = _points(X)
    first, second = _pairs(len(x))
    return _between(x[first], x[second], x, metric, p, w, V, VI)


@_mirror
def squareform(X: Any) -> Any:
    if (x := lift(X)).ndim == 2:
        return x[_pairs(len(x))]
    n = math.ceil(math.sqrt(2 * len(x))) or 1
    upper = np.zeros((n, n), x.dtype, like=x)
    upper[_pairs(n)] = x
    return upper + upper.T


def _pairs(count: int) -> tuple[Any, ...]:
    check_fits("the indices of all pairs", count * count)
    return np.triu_indices(count, 1)


def _points(array: Any) -> Any:
    if (x := lift(array, FLOAT64)).ndim != 2:
        raise ValueError(f"expected a matrix with a point in each row, but got shape {x.shape}")
    return x


def _between(a: Any, b: Any, every: Any, metric: str, p: float, w: Any, V: Any, VI: Any) -> Any:
    """Points lie along the last axis. A scale that is not given comes from `every` point."""
    if metric not in _METRICS:
        raise untraceable(f"the metric {metric!r} is not supported", f"use one of {', '.join(_METRICS)}")
    weights = 1 if w is None else lift(w)
    if metric in ("cosine", "correlation"):
        if metric == "correlation":
            a, b = (x - np.average(x, -1, w, keepdims=True) for x in (a, b))
        return 1 - np.sum(weights * a * b, -1) / np.sqrt(np.sum(weights * a * a, -1) * np.sum(weights * b * b, -1))
    offsets, order = a - b, _ORDERS.get(metric, p if metric == "minkowski" else 2)
    if metric == "mahalanobis":
        precision = np.linalg.inv(np.atleast_2d(np.cov(every.T))) if VI is None else VI
        return _root(np.sum(offsets @ precision * offsets, -1))
    if metric == "seuclidean":
        weights = 1 / (np.var(every, 0, ddof=1) if V is None else lift(V))
    if order == math.inf:
        return np.max(abs(offsets) * (weights != 0), -1)
    if order != 2:
        return np.linalg.norm(weights ** (1 / order) * offsets, order, -1)
    total = np.sum(weights * offsets**2, -1)
    return total if metric == "sqeuclidean" else _root(total)


def _root(square: Any) -> Any:
    """With a gradient of 0 at 0, as the norms have."""
    return np.where(square == 0, 0, np.sqrt(np.where(square == 0, 1, square)))
