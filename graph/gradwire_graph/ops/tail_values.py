"""SciPy's distribution functions, mended where its own are wrong or slow. Each takes float64 arrays of one shape."""

import math

import numpy as np

from gradwire_graph.ops.library import scipy_module
from gradwire_proto.dtypes import Array


def gammainc(a: Array, x: Array) -> Array:
    values, chosen = np.asarray(scipy_module("special").gammainc(a, x)), _is_below_a_narrow_peak(a, x)
    values[chosen] = _below_a_narrow_peak(a[chosen], x[chosen])
    return values


def gammaincc(a: Array, x: Array) -> Array:
    values, chosen = np.asarray(scipy_module("special").gammaincc(a, x)), _is_below_a_narrow_peak(a, x)
    values[chosen] = 1 - _below_a_narrow_peak(a[chosen], x[chosen])
    return values


def _is_below_a_narrow_peak(a: Array, x: Array) -> Array:
    """There SciPy stops its series too soon. At a = 10¹⁰ and five standard deviations out, it gives a tenth."""
    return np.asarray((a > 1e5) & (x < a - 4 * np.sqrt(a)) & (x > 0.8 * a))


def _below_a_narrow_peak(a: Array, x: Array) -> Array:
    """Two terms of Temme's uniform expansion."""
    gap, v = (x - a) / a, (x - a) / (x + a)
    fall = gap * v - sum(2 * v**power / power for power in range(3, 21, 2))  # gap − log(1 + gap)
    eta = -np.sqrt(2 * fall)
    correction = 1 / gap - 1 / eta + (eta**-3 - gap**-3 - gap**-2 - 1 / (12 * gap)) / a
    scaled = scipy_module("special").erfcx(np.sqrt(a * fall)) / 2 - correction / np.sqrt(2 * math.pi * a)
    return np.asarray(np.exp(-a * fall) * scaled)


def betaincc(a: Array, b: Array, x: Array) -> Array:
    """SciPy's takes fifteen times as long as `betainc`, so it gets only what both 1 − x and 1 − betainc would spoil."""
    special, is_small = scipy_module("special"), x < 1 / 64
    found = special.betainc(np.where(is_small, a, b), np.where(is_small, b, a), np.where(is_small, x, 1 - x))
    values: Array = np.where(is_small, 1 - found, found)
    chosen = np.asarray(is_small & ~(found < 0.99))
    values[chosen] = special.betaincc(a[chosen], b[chosen], x[chosen])
    return values


def stdtr(df: Array, x: Array) -> Array:
    """SciPy's loses digits near 0 at one degree of freedom, and gives a tail of 0 once x² overflows."""
    special = scipy_module("special")
    values = np.where(df == 1, np.arctan2(1, -x) / math.pi, special.stdtr(df, x))
    chosen = np.asarray((abs(x) > 1e100) & (df > 0) & (df < 4))
    df, x = df[chosen], x[chosen]
    tail = (np.sqrt(df) / abs(x)) ** df / (df * special.beta(df / 2, 0.5))
    values[chosen] = np.where(x < 0, tail, 1 - tail)
    return values
