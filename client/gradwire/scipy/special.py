"""`scipy.special`. Its ufuncs, such as `expit` and `gammaln`, take traced arrays as they are."""

import math
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import common_dtype, lift, step
from gradwire._trace.recorder.sizes import check_fits
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._reductions import reduce
from gradwire.scipy._mirror import fallback, mirrors
from gradwire.scipy._ufuncs import promoted, special
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_proto.dtypes import compute_dtype, real_dtype

__getattr__ = fallback("special")
_mirror = mirrors("special")


@_mirror
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    x = inexact(a)
    if b is None and x.dtype.kind != "c":
        out = reduce("logsumexp", x, axis, keepdims)
        return (out, lift(out > -math.inf, x.dtype)) if return_sign else out
    dtype = common_dtype(x, 1 if b is None else b)
    wide = compute_dtype(dtype)
    x, weights = np.broadcast_arrays(lift(x, wide), lift(1 if b is None else b, wide))
    peak, largest = _peak(np.where(weights == 0, -math.inf, x.real), axis), float(np.finfo(wide).max)
    # An element with a weight of zero may lie so far above the peak that its exponential overflows. Two huge factors
    # then stand in for that, so that its term is still zero, and the slope by its weight is still infinite.
    overflows = (weights == 0) & ~(x.real - peak < math.log(largest) - 1e-3)
    huge = np.where(overflows, largest, lift(1, peak.dtype))
    total = np.sum(weights * huge * np.exp(np.where(overflows, 0, x - peak)) * huge, axis, keepdims=keepdims)
    peak = np.reshape(peak, total.shape)
    if return_sign:
        return lift(np.log(abs(total)) + peak, real_dtype(dtype)), lift(np.sign(total), dtype)
    return lift(np.log(total) + peak, dtype)


def _peak(x: Any, axis: Any) -> Any:
    """A shift that keeps exponentials in range. It cancels, so it needs no gradient."""
    peak = step(StopGradient(), np.max(x, axis, keepdims=True))
    return np.where(np.isfinite(peak), peak, 0)


@_mirror
def softmax(x: Any, axis: Any = None) -> Any:
    powers = np.exp(inexact(x) - _peak(inexact(x), axis))
    return powers / np.sum(powers, axis, keepdims=True)


@_mirror
def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = inexact(x) - _peak(inexact(x), axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@_mirror
def softplus(x: Any) -> Any:
    return np.logaddexp(0, lift(x))


@_mirror
def zeta(x: Any, q: Any) -> Any:
    return special("zeta", x, q)


@_mirror
def polygamma(n: Any, x: Any) -> Any:
    order, x = promoted("polygamma", lift(n), x)
    order = step(StopGradient(), order)
    higher = np.maximum(order, 1) + 1
    scale = np.where(order % 2 == 0, -1, lift(1, x.dtype)) * special("gamma", higher)
    return np.where(order == 0, special("digamma", x), scale * special("zeta", higher, x))


@_mirror
def multigammaln(a: Any, d: int) -> Any:
    """Where SciPy would refuse an `a` that is too small, this gives NaN."""
    x, d = inexact(a), int(d)
    check_fits("the terms of multigammaln", d)
    terms = special("gammaln", x[..., None] - (np.arange(d) / 2).astype(x.dtype))
    return np.where(x > (d - 1) / 2, np.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi), math.nan)
