"""What random draws are made of: a hash of a key and a counter, and the map from uniform numbers to normal ones.

A draw depends only on its key and its position, so any thread can compute any element, and compute it again.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.polynomial import Chebyshev

from gradwire_graph.graph import Node, apply
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_proto.dtypes import FLOAT32, FLOAT64, Array, DType

UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)

# Anything whose operators act on unsigned 32-bit integers: an array, or a value in generated code.
_Word = TypeVar("_Word", bound=Any)

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
# NumPy makes a hundred passes over its arrays here, so it takes pieces that stay in the cache.
_PIECE = 1 << 14
# Of −log(1 − x²): where the tails start, and a bound on it for every float64 between −1 and 1.
_TAIL, _LARGEST = 6.25, 36.1


def threefry(key0: _Word, key1: _Word, high: _Word, low: _Word) -> tuple[_Word, _Word]:
    """Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    keys = key0, key1, key0 ^ key1 ^ _KEY_PARITY
    high, low = high + key0, low + key1
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            high = high + low
            low = ((low << rotation) | (low >> (32 - rotation))) ^ high
        high, low = high + keys[group % 3], low + (keys[(group + 1) % 3] + group)
    return high, low


class Threefry(Elementwise):
    """From the two words of a key and the two of a counter, 64 random bits. The high word of each comes first."""

    name, arity, takes = "threefry", 4, (UINT32,)

    @staticmethod
    def gives(dtype: DType) -> DType:
        return UINT64

    def evaluate(self, *words: Array) -> Any:
        return _in_pieces(_hashes, UINT64, *words)


class ToNormal(Elementwise):
    """√2·erfinv(x), which is standard normal if x is uniform on (−1, 1).

    Unlike `erfinv`, it is evaluated without SciPy, which a client may not have.
    """

    name, takes = "to_normal", (FLOAT32, FLOAT64)

    def body(self, x: Node) -> Node:
        return apply("erfinv", x) * math.sqrt(2)

    def evaluate(self, x: Array) -> Any:
        with np.errstate(all="ignore"):
            return _in_pieces(_normals, x.dtype, x)


def _in_pieces(function: Callable[..., Array], dtype: DType, *arrays: Array) -> Array:
    """An elementwise function, which gets only one-dimensional arrays. NumPy's scalars would warn of overflow."""
    result = np.empty(np.broadcast_shapes(*[x.shape for x in arrays]), dtype)
    flat, inputs = result.reshape(-1), [np.broadcast_to(x, result.shape).reshape(-1) for x in arrays]
    for start in range(0, result.size, _PIECE):
        flat[start : start + _PIECE] = function(*[x[start : start + _PIECE] for x in inputs])
    return result


def _hashes(*words: Array) -> Any:
    high, low = threefry(*words)
    return high.astype(UINT64) << 32 | low


def _normals(x: Array) -> Array:
    """The result over x is a smooth function of w = −log(1 − x²), and in the tails of √w."""
    x, (central, tail) = x.astype(FLOAT64), _interpolants()
    w = -np.log((1 - x) * (1 + x))
    ratios: Array = central(w)
    if (in_tail := w > _TAIL).any():
        ratios[in_tail] = np.where(w[in_tail] > _LARGEST, np.inf, tail(np.sqrt(w[in_tail])))
    return x * ratios


@functools.cache
def _interpolants() -> tuple[Chebyshev, Chebyshev]:
    """Python's own quantile function is accurate, but takes one number at a time, so it only supplies the nodes."""
    quantile = np.vectorize(statistics.NormalDist().inv_cdf)

    def ratio(w: Array) -> Any:
        rest = np.exp(-w) / (1 + np.sqrt(-np.expm1(-w)))  # 1 − x, with all its digits
        return -quantile(rest / 2) / (1 - rest)

    def fit(function: Callable[[Array], Any], low: float, high: float, degree: int) -> Chebyshev:
        points = low + (high - low) * (np.polynomial.chebyshev.chebpts1(8 * degree) + 1) / 2
        values = function(points)
        rough = Chebyshev.fit(points, values, degree, (low, high))
        return rough + Chebyshev.fit(points, values - rough(points), degree, (low, high))  # mends its rounding errors

    return fit(ratio, 0, _TAIL, 23), fit(lambda root: ratio(root**2), math.sqrt(_TAIL), math.sqrt(_LARGEST), 30)
