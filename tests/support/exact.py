"""The gradients of the real reductions, one slice at a time, in decimals whose range no product can leave.

These follow the definitions in the docs and share nothing with the server, so they can judge double precision too.
"""

import decimal
import itertools
import math
import operator
from decimal import Decimal

import numpy as np


def _shared(g, chosen):
    return [g / sum(chosen) if each else 0 for each in chosen]


def _extreme(pick):
    def gradient(x, g):
        if any(nans := [each.is_nan() for each in x]):
            return _shared(g, nans)
        best = pick(x)
        return _shared(g, [each == best for each in x])

    return gradient


def _prod(x, g):
    before = list(itertools.accumulate(x[:-1], operator.mul, initial=g))
    after = list(itertools.accumulate(x[:0:-1], operator.mul, initial=1))
    return [a * b for a, b in zip(before, reversed(after), strict=True)]


def _frobenius_norm(x, g):
    norm = sum(each * each for each in x).sqrt()
    if not norm.is_finite():
        return [math.nan] * len(x)
    return [g * each / norm if norm else 0 for each in x]


def _logsumexp(x, g):
    if any(each.is_nan() for each in x):
        return [math.nan] * len(x)
    if (peak := max(x)).is_infinite():
        return _shared(g, [each == peak > 0 for each in x])
    # The difference is rounded to a double, as in any implementation. The exponential would magnify that rounding.
    weights = [Decimal(float(each) - float(peak)).exp() for each in x]
    total = sum(weights)
    return [g * each / total if each else 0 for each in weights]


_GRADIENTS = {
    "sum": lambda x, g: [g] * len(x),
    "mean": lambda x, g: [g / len(x)] * len(x),
    "nansum": lambda x, g: [0 if each.is_nan() else g for each in x],
    "nanmean": lambda x, g: _shared(g, [not each.is_nan() for each in x]),
    "max": _extreme(max),
    "min": _extreme(min),
    "amax": _extreme(max),
    "amin": _extreme(min),
    "prod": _prod,
    "frobenius_norm": _frobenius_norm,
    "logsumexp": _logsumexp,
}


def reduce_grad(kind, x, g, axis):
    """In the dtype of `x`."""
    slices = np.moveaxis(x, axis, -1)
    dx = np.empty(slices.shape)
    with decimal.localcontext(prec=40, traps=[]):
        for index in np.ndindex(g.shape):
            values = [Decimal(each) for each in slices[index].tolist()]
            dx[index] = [float(each) for each in _GRADIENTS[kind](values, Decimal(g[index].item()))]
    with np.errstate(over="ignore"):
        return np.moveaxis(dx, -1, axis).astype(x.dtype)
