"""Differences, integrals, interpolation, polynomials and convolution."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradwire._arguments import reduced_axes
from gradwire._trace.arrays.tracer import common_dtype, has_tracer, lift
from gradwire._trace.dispatch.table import new_arrays, supports
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._searching import searchsorted
from gradwire.numpy._shapes import broadcast, last
from gradwire_proto.dtypes import BOOL, FLOAT64, INT64, compute_dtype

# A filter of up to this length is a sum of shifted slices.
_SHORT_FILTER = 16


@supports("diff", views=True)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not n:
        return a
    x = last(a, axis)
    if prepend is not None or append is not None:
        parts = [lift(each) for each in (prepend, a, append) if each is not None]
        x = np.concatenate(
            [last(each, axis) if each.ndim else broadcast(each, (*x.shape[:-1], 1)) for each in parts], -1
        )
    for _ in range(n):
        x = x[..., 1:] != x[..., :-1] if x.dtype == BOOL else x[..., 1:] - x[..., :-1]
    return new_arrays(np.moveaxis(x, -1, axis))


supports("ediff1d")(lambda ary: _diff(np.ravel(ary)))


@supports("gradient")
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    y = inexact(f)
    axes = (
        range(y.ndim) if axis is None else [reduced_axes("gradient", y.shape, each)[0] for each in np.atleast_1d(axis)]
    )
    spacings = varargs if len(varargs) == len(axes) else (varargs or (1.0,)) * len(axes)
    slopes = [
        lift(np.moveaxis(_slopes(last(y, each), spacing, edge_order), -1, each), y.dtype)
        for each, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(y: Any, spacing: Any, edge_order: int) -> Any:
    """Those of the parabola through each point and its neighbours."""
    if edge_order not in (1, 2) or y.shape[-1] <= edge_order:
        raise ValueError("edge_order must be 1 or 2, and the array must have more elements than that along the axis")
    gaps = np.diff(inexact(spacing)) if np.ndim(spacing) else broadcast(lift(spacing, y.real.dtype), (y.shape[-1] - 1,))
    before, after = gaps[:-1], gaps[1:]
    inner = (y[..., 2:] - y[..., :-2]) / (before + after)
    if np.ndim(spacing):
        # Between equal gaps a point has no part in its own slope, even if it is not finite.
        centre = np.where((before == after) & ~np.isfinite(y[..., 1:-1]), 0, y[..., 1:-1])
        sides = (y[..., 2:] * (before / after) - y[..., :-2] * (after / before)) / (before + after)
        inner = sides + centre * ((after - before) / after / before)
    first = _slope_at_start(y[..., :3], gaps[:2], edge_order)
    final = _slope_at_start(y[..., :-4:-1], -gaps[:-3:-1], edge_order)
    return np.concatenate([first, inner, final], -1)


def _slope_at_start(y: Any, gaps: Any, edge_order: int) -> Any:
    if edge_order == 1:
        return (y[..., 1:2] - y[..., :1]) / gaps[0]
    chords = np.diff(y) / gaps
    reach = gaps[0] / (gaps[0] + gaps[1])
    return chords[..., :1] * (1 + reach) - chords[..., 1:] * reach


@supports("trapezoid", "trapz")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = last(y, axis)
    widths = dx if x is None else np.diff(lift(x) if np.ndim(x) == 1 else last(x, axis))
    return np.sum(widths * (heights[..., 1:] + heights[..., :-1]) / 2.0, -1)


def between(low: Any, high: Any, share: Any) -> Any:
    """A point on the line from one value to the other. At each end it is exactly that end, whatever the other is."""
    rise, is_nearer_low = high - low, share < 0.5
    end, offset = np.where(is_nearer_low, low, high), np.where(is_nearer_low, share, share - 1)
    from_end = end + offset * np.where(np.isfinite(rise), rise, 0)
    is_steep = ~np.isfinite(rise) & (offset != 0)
    by_weights = np.where(is_steep, low, 0) * (1 - share) + np.where(is_steep, high, 0) * share
    return np.where(is_steep, by_weights, from_end)


@supports("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    at, knots, values = lift(x, FLOAT64), lift(xp, FLOAT64), lift(fp)
    values = lift(values, compute_dtype(values.dtype, FLOAT64))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ValueError("xp and fp must be vectors of one length, and not empty")
    if period is not None:
        at, order, period = at % abs(period), np.argsort(knots % abs(period)), abs(period)
        knots, values, left, right = (knots % period)[order], values[order], None, None
        knots = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
        values = np.concatenate([values[-1:], values, values[:1]])
    inside = values[0] + 0 * at
    if len(knots) > 1:
        piece = np.clip(searchsorted(knots, at, "right") - 1, 0, len(knots) - 2)
        # At a knot whose right neighbour is not finite, only the piece on the left has a slope.
        goes_left = (at == knots[piece]) & (at < knots[-1]) & ~np.isfinite(values[piece + 1])
        piece = np.where(goes_left, np.maximum(piece - 1, 0), piece)
        start, end, is_outside = knots[piece], knots[piece + 1], (at < knots[0]) | (at > knots[-1])
        is_flat = (start == end) | np.isinf(start) | np.isinf(end)
        share = np.where(is_flat | is_outside, 0, at - start) / np.where(is_flat, 1, end - start)
        takes_end = (at == end) | (start == -math.inf) & (at > start)
        share = np.where(np.isnan(at), math.nan, np.where(is_flat, takes_end, share))
        inside = between(values[piece], values[piece + 1], share)
    ends = [values[end] if given is None else given for end, given in ((0, left), (-1, right))]
    return np.select([at < knots[0], at > knots[-1]], ends, inside)


@supports("polyval")
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(lift(x))
    for coefficient in lift(p) if has_tracer(p) else np.asarray(p):
        total = total * lift(x) + coefficient
    return total


@supports("vander")
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    base = lift(x, np.promote_types(lift(x).dtype, INT64))
    if base.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    count = len(base) if N is None else N
    powers = [np.ones_like(base)]
    while len(powers) < count:
        powers.append(powers[-1] * base)
    return np.stack(powers if increasing else powers[::-1], 1)[:, :count]


@supports("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    dtype = common_dtype(lift(a), lift(v))
    signal, kernel = sorted([np.atleast_1d(lift(each, dtype)) for each in (a, v)], key=len, reverse=True)
    if signal.ndim != 1 or kernel.ndim != 1 or not kernel.size or mode not in ("full", "same", "valid"):
        raise ValueError("expected two vectors that are not empty, and a mode of 'full', 'same' or 'valid'")
    n, m = len(signal), len(kernel)
    before, after = {"full": (m - 1, m - 1), "same": (m // 2, (m - 1) // 2), "valid": (0, 0)}[mode]
    padded, count = np.pad(signal, (before, after)), before + n + after - (m - 1)
    position, zero = np.arange(count, like=signal), lift(0, dtype)
    # The padding is left out, since the kernel may hold inf or NaN.
    if m > _SHORT_FILTER:
        products = sliding_window_view(padded, m) * kernel[::-1]
        place = position[:, None] + np.arange(-before, m - before, like=signal)
        return np.sum(np.where((place >= 0) & (place < n), products, zero) if before else products, -1, dtype)
    terms = []
    for shift in range(m):
        term = padded[shift : shift + count] * kernel[m - 1 - shift]
        term = np.where(position >= before - shift, term, zero) if shift < before else term
        terms.append(np.where(position < before + n - shift, term, zero) if shift > m - 1 - after else term)
    return sum(terms[1:], terms[0])


@supports("correlate")
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = lift(a), np.conjugate(lift(v))
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(a[::-1], v, mode)[::-1]
