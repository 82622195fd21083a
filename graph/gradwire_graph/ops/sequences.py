"""Ops along the last axes of an array: sorting, running totals and Fourier transforms."""

import math
from typing import Any

import numpy as np

from gradwire_graph.checks import Shape, check_dtype, check_shape, shape_error
from gradwire_graph.graph import Gradients, Node, where
from gradwire_graph.ops.library import LibraryOp, scipy_module
from gradwire_graph.ops.shape_ops import Concatenate, Slice
from gradwire_graph.ops.sources import indices
from gradwire_proto.dtypes import (
    COMPLEX,
    COMPLEX64,
    EXACT,
    FLOAT32,
    FLOAT64,
    INEXACT,
    INT64,
    REAL,
    Array,
    DType,
    compute_dtype,
    real_dtype,
)
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# The longest Fourier transform whose plan may stay in memory. Those of SciPy then take at most about 20 MB.
_MAX_KEPT_PLAN = 8192
# A sum of up to so many terms in single precision keeps five digits, even if they are equal and are added in order.
_MAX_SINGLE_TERMS = 1024


def drifts(dtype: DType, terms: int) -> bool:
    """Whether a sum whose terms are added in order needs a total in double precision."""
    return dtype in (FLOAT32, COMPLEX64) and terms > _MAX_SINGLE_TERMS


class Argsort(LibraryOp):
    """Stable, and with NaN last."""

    name, item_rank, temporaries = "argsort", 1, 4

    def infer(self, x: Spec) -> Spec:
        _check_rank(x, 1)
        check_dtype("x", x, REAL + EXACT)
        return Spec(x.shape, INT64)

    def flops(self, *inputs: Spec) -> int:
        return 200 * inputs[0].size * inputs[0].shape[-1].bit_length()

    def evaluate(self, x: Array) -> Any:
        return np.argsort(x, axis=-1, kind="stable")


class Cumsum(LibraryOp):
    name, item_rank = "cumsum", 1
    is_linear = True

    def infer(self, x: Spec) -> Spec:
        _check_rank(x, 1)
        check_dtype("x", x, INEXACT + EXACT[1:])
        return x

    def evaluate(self, x: Array) -> Any:
        if not drifts(x.dtype, x.shape[-1]):
            return np.cumsum(x, axis=-1, dtype=x.dtype)
        wide = x.astype(compute_dtype(x.dtype, FLOAT64))
        totals = np.cumsum(wide, axis=-1, out=wide).astype(x.dtype)
        if np.isfinite(totals).all():
            return totals
        narrow = np.cumsum(x, axis=-1)  # as in NumPy, a total that has overflowed never comes back
        np.copyto(totals, narrow, where=~np.isfinite(narrow))
        return totals

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [_reversed(self(_reversed(g)))]


class Cumprod(LibraryOp):
    name, item_rank = "cumprod", 1

    def infer(self, x: Spec) -> Spec:
        return Cumsum().infer(x)

    def evaluate(self, x: Array) -> Any:
        return np.cumprod(x, axis=-1, dtype=x.dtype)

    def smooth_body(self, x: Node) -> Node:
        """By products of neighbours, then of their pairs, and so on. It never divides, so zeros are no trouble."""
        *batch, n = x.shape
        if n < 2:
            return x
        even, odd = _every(x, 0, 2, n // 2), _every(x, 1, 2, n // 2)
        at_odd = self.smooth_body(even * odd)
        at_even = Concatenate(len(batch))(x.part(-1, 0, 1), at_odd.part(-1, 0, n // 2 - 1) * even.part(-1, 1, n // 2))
        pairs = Concatenate(len(batch) + 1)(*[each.reshape((*batch, n // 2, 1)) for each in (at_even, at_odd)])
        products = pairs.reshape((*batch, n // 2 * 2))
        if n % 2:
            return Concatenate(len(batch))(products, products.part(-1, n - 2, n - 1) * x.part(-1, n - 1, n))
        return products


class _Fourier(LibraryOp):
    """Over the last axes, whose lengths before the transform are `dims`. Neither direction divides by them."""

    dims: Shape

    @property
    def temporaries(self) -> int:
        """A length with a large prime factor is transformed by way of others, which are over twice as long."""
        has_small_factors = all(pow(2 * 3 * 5 * 7 * 11, 64, length) == 0 for length in self.dims)
        return 6 if has_small_factors else 24

    @property
    def item_rank(self) -> int:
        return len(self.dims)

    def flops(self, *inputs: Spec) -> int:
        return 10 * inputs[0].size * math.prod(self.dims).bit_length()

    def _check(self, x: Spec, *, half: bool = False) -> Shape:
        """Gives the batch."""
        if min(self.dims, default=0) < 1:
            raise InvalidArgumentError(f"dims is {self.dims}; expected at least one length, and none below 1")
        batch = x.shape[: -len(self.dims)]
        check_shape("x", x, batch + (self._half if half else self.dims), f"for the lengths {self.dims}")
        return batch

    @property
    def _library(self) -> Any:
        """SciPy is faster, since it keeps its plans. But it keeps 16 of each kind, however large, and NumPy none."""
        return scipy_module("fft") if max(self.dims) <= _MAX_KEPT_PLAN else np.fft

    @property
    def _axes(self) -> Shape:
        return tuple(range(-len(self.dims), 0))

    @property
    def _half(self) -> Shape:
        return *self.dims[:-1], self.dims[-1] // 2 + 1

    def _is_mirrored(self, spectrum: Node) -> Node:
        """Whether each frequency of a half spectrum stands for its negative too."""
        (frequency,) = indices(spectrum.graph, spectrum.shape[-1:])
        return (frequency > 0) & (frequency * 2 < self.dims[-1])


class Fft(_Fourier):
    name = "fft"
    inverse: bool

    def infer(self, x: Spec) -> Spec:
        self._check(x)
        check_dtype("x", x, COMPLEX)
        return x

    def evaluate(self, x: Array) -> Any:
        fft = self._library
        return fft.ifftn(x, axes=self._axes, norm="forward") if self.inverse else fft.fftn(x, axes=self._axes)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [Fft(self.dims, not self.inverse)(g)]


class Rfft(_Fourier):
    name = "rfft"

    def infer(self, x: Spec) -> Spec:
        check_dtype("x", x, (FLOAT32, FLOAT64))
        return Spec(self._check(x) + self._half, compute_dtype(x.dtype, COMPLEX64))

    def evaluate(self, x: Array) -> Any:
        return self._library.rfftn(x, axes=self._axes)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [Irfft(self.dims)(where(self._is_mirrored(g), g * 0.5, g))]


class Irfft(_Fourier):
    """It ignores the imaginary parts that the spectrum of a real signal cannot have."""

    name = "irfft"

    def infer(self, x: Spec) -> Spec:
        check_dtype("x", x, COMPLEX)
        return Spec(self._check(x, half=True) + self.dims, real_dtype(x.dtype))

    def evaluate(self, x: Array) -> Any:
        return self._library.irfftn(x, self.dims, self._axes, norm="forward")

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        spectrum = Rfft(self.dims)(g)
        return [where(self._is_mirrored(x), spectrum + spectrum, spectrum)]


def _check_rank(x: Spec, rank: int) -> None:
    if len(x.shape) < rank:
        raise shape_error(f"x has shape {x.shape}; expected at least {rank} dimension")


def _every(x: Node, start: int, step: int, count: int) -> Node:
    rank = len(x.shape) - 1
    return Slice((0,) * rank + (start,), (1,) * rank + (step,), (*x.shape[:-1], count))(x)


def _reversed(x: Node) -> Node:
    return _every(x, x.shape[-1] - 1, -1, x.shape[-1])
