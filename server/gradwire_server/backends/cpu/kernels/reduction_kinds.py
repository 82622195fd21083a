"""Each reduction's gradient as functions of single elements, for the skeleton in `reductions` to sweep."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_server.backends.cpu.kernels import scalars
from gradwire_server.backends.cpu.kernels.base import inlined, select

Number: TypeAlias = Any

# Double precision keeps counts exact and long sums clear of rounding.
_EMPTY_SUM = np.float64(0)


def _max_or_nan(a: Number, b: Number) -> Number:
    # One select would do, but LLVM makes a masked store of that, which is slow on AMD.
    return select(b > a, b, a) + select(b != b, b, np.float32(0))


@dataclass(frozen=True, kw_only=True)
class Kind:
    # The peak is `pick` over the `key` of every element, starting from `no_peak`, and then settled.
    has_peak: bool = True
    no_peak: Number
    key: Callable[..., Number]
    pick: Callable[..., Number] = _max_or_nan
    settle: Callable[..., Number] = lambda peak: peak
    # The total is `combine` over term(element, peak). It comes with a power of two, which only prod uses.
    no_total: Number = _EMPTY_SUM
    term: Callable[..., tuple[Number, int]]
    combine: Callable[..., tuple[Number, int]] = lambda a, power, b, _: (a + b, power)
    # finish(total, power, g) gives the slice's two factors, and share(element, peak, *factors) the gradient.
    factor_types: tuple[DType, DType]
    finish: Callable[..., tuple[Number, Number]]
    share: Callable[..., Number]


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _extreme(sign: int, dtype: DType) -> Kind:
    zero, factor = dtype.type(0), dtype.type(sign)
    ties = inlined(lambda x, peak: (x * factor == peak) | (x != x))
    return Kind(
        no_peak=dtype.type(-math.inf),
        key=lambda x: x * factor,
        term=lambda x, peak: (1.0 if ties(x, peak) else 0.0, 0),
        factor_types=(dtype, dtype),
        finish=lambda count, _, g: (g / count, zero),
        share=lambda x, peak, each, _: select(ties(x, peak), each, zero),
    )


def _skipping_nan(mean: bool, dtype: DType) -> Kind:
    zero, nothing, divide = dtype.type(0), np.int8(0), scalars.divide_for(dtype)
    return Kind(
        has_peak=False,
        no_peak=nothing,
        key=lambda x: nothing,
        term=lambda x, _: (1.0 if mean and x == x else 0.0, 0),
        factor_types=(dtype, nothing.dtype),
        finish=lambda count, _, g: (divide(g, count if mean else 1.0), nothing),
        share=lambda x, peak, each, _: select(x == x, each, zero),
    )


def _logsumexp(dtype: DType) -> Kind:
    zero, inf, exp = dtype.type(0), dtype.type(math.inf), scalars.exp_for(dtype)
    weight = inlined(lambda x, peak: exp(select(x == peak, zero, x - peak)))

    def share(x: Number, peak: Number, factor: Number, _: Number) -> Number:
        value = weight(x, peak) * factor
        return zero if ((x == -inf) & (peak == peak)) | ((peak == inf) & (x != peak)) else value

    return Kind(
        no_peak=-inf,
        key=lambda x: x,
        term=lambda x, peak: (weight(x, peak), 0),
        factor_types=(dtype, dtype),
        finish=lambda total, _, g: (g / total, zero),
        share=share,
    )


def _frobenius_norm(dtype: DType) -> Kind:
    real = _real(dtype)
    zero, tiny, one = dtype.type(0), np.finfo(dtype).tiny, real.type(1)
    size, times = scalars.size_for(dtype), scalars.times_for(dtype)

    def term(x: Number, scale: Number) -> tuple[Number, int]:
        x = times(x, scale)
        return (x * x.conjugate()).real, 0

    def share(x: Number, scale: Number, over_norm: Number, g: Number) -> Number:
        value = times(times(times(x, scale), over_norm), g)
        return zero if over_norm == math.inf else value

    return Kind(
        no_peak=real.type(0),
        key=lambda x: size(x),
        # The scale that brings the elements near 1. The bounds keep it a normal number; inf makes it NaN.
        settle=lambda peak: one / min(max(peak, tiny), one / tiny) + (peak - peak),
        term=term,
        factor_types=(real, real),
        finish=lambda total, _, g: (1 / math.sqrt(total), g.real),
        share=share,
    )


# The elements that a product leaves out. Its peak has each bit once, and again three bits up if it came twice.
_ZERO, _INF, _NAN = 1, 2, 4


def _prod(dtype: DType) -> Kind:
    """As in `ops.product`: a mantissa and a power of two, in double precision."""
    wide = dtypes.compute_dtype(dtype, dtypes.FLOAT64)
    one, to_wide, is_real = wide.type(1), wide.type, dtype.kind != "c"
    size, times, divide = scalars.size_for(wide), scalars.times_for(wide), scalars.divide_for(wide)
    split, scale = scalars.split_for(wide), scalars.scale_for(wide)

    @inlined
    def special(x: Number) -> Number:
        magnitude = size(to_wide(x))
        unbounded = _INF if is_real and magnitude == math.inf else _NAN
        return np.int32(_ZERO if magnitude == 0 else 0 if magnitude < math.inf else unbounded)

    @inlined
    def regular(x: Number) -> Number:
        stand_in = -one if is_real and x.real < 0 else one
        return split(stand_in if special(x) else to_wide(x))

    def combine(a: Number, a_power: int, b: Number, b_power: int) -> tuple[Number, int]:
        mantissa, power = split(a * b)
        return mantissa, power + a_power + b_power

    def finish(total: Number, power: int, g: Number) -> tuple[Number, int]:
        mantissa, g_power = split(to_wide(g))
        return mantissa * total.conjugate(), power + g_power

    def share(x: Number, seen: Number, total: Number, power: int) -> Number:
        mantissa, own_power = regular(x)
        if is_real:
            others = divide(total, mantissa.real)
        else:
            others = divide(total * mantissa, (mantissa * mantissa.conjugate()).real)
        among = (seen & 7 & ~special(x)) | (seen >> 3)
        factor = 0.0 if among == _ZERO else math.inf if among == _INF else math.nan
        value = scale(others, power - own_power)
        return times(others, factor) if among else value

    return Kind(
        no_peak=np.int32(0),
        key=lambda x: special(x),
        pick=lambda a, b: a | b | ((a & b & 7) << 3),
        no_total=one,
        term=lambda x, _: regular(x),
        combine=combine,
        factor_types=(wide, np.dtype(np.int64)),
        finish=finish,
        share=share,
    )


KINDS: dict[str, Callable[[DType], Kind]] = {
    "nansum": functools.partial(_skipping_nan, False),
    "nanmean": functools.partial(_skipping_nan, True),
    "amax": functools.partial(_extreme, 1),
    "amin": functools.partial(_extreme, -1),
    "prod": _prod,
    "frobenius_norm": _frobenius_norm,
    "logsumexp": _logsumexp,
}
