"""Draws of bools, integers and orders."""

import math
from typing import Any

import numpy as np

from gradwire._arguments import flag
from gradwire.random._arrays import array, constant, positions, result
from gradwire.random._checks import (
    check_broadcast,
    checked_axis,
    checked_dtype,
    checked_key,
    checked_parameter,
    checked_shape,
    read,
    refused,
)
from gradwire.random._continuous import fractions, gumbels
from gradwire.random._generator import random_bits, split_key
from gradwire_graph.checks import Shape
from gradwire_graph.ops.randomness import UINT32
from gradwire_proto.dtypes import EXACT, INT32, INT64, REAL, DType, epsilon


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None, mode: str = "low") -> Any:
    """True with probability `p`. With `mode="high"` it takes twice the bits, for a `p` near its dtype's epsilon."""
    key, shape = checked_key("bernoulli", key), None if shape is None else checked_shape("bernoulli", shape)
    p = _floats("bernoulli", "p", p, shape)
    shape = p.shape if shape is None else shape
    if not _is_precise("bernoulli", mode):
        return result(fractions(key, shape, p.dtype) < p)
    coarse, fine = fractions(key, (2, *shape), p.dtype)
    return result(fine * constant(epsilon(p.dtype), p.dtype) < p - coarse)


def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = None) -> Any:
    """Uniform integers from `minval` up to `maxval`, which is left out. They are int64 unless a dtype is given."""
    key, shape = checked_key("randint", key), checked_shape("randint", shape)
    dtype = checked_dtype("randint", dtype, INT64, EXACT[1:])
    low, high = (
        checked_parameter("randint", name, bound, shape) for name, bound in (("minval", minval), ("maxval", maxval))
    )
    low, high = (x if x.dtype.kind in "iu" else array(x, INT64) for x in (low, high))
    working = dtype if dtype.itemsize >= 4 else INT32
    unsigned = np.dtype(f"u{working.itemsize}")
    first, end = (array(_clipped(x, dtype), working) for x in (low, high))
    takes_largest = high > constant(min(np.iinfo(dtype).max, np.iinfo(high.dtype).max), high.dtype)
    with np.errstate(over="ignore", divide="ignore"):  # these integers are meant to wrap around
        count = array(end, unsigned) - array(first, unsigned) + array(takes_largest, unsigned)
        offsets = _below(key, shape, np.where(end > first, count, constant(1, unsigned)))
        return result(array(array(first, unsigned) + offsets, dtype))


def categorical(
    key: Any, logits: Any, axis: int = -1, shape: Any = None, replace: bool = True, mode: str | None = None
) -> Any:
    """Indices along an axis of `logits`, with the probabilities of their softmax.

    `shape` ends with the other axes of `logits`, and may have more in front, for several draws from each distribution.
    """
    key, logits = checked_key("categorical", key), _floats("categorical", "logits", logits)
    if not logits.ndim:
        raise refused("categorical", "logits is a scalar; expected an array with an axis of categories")
    axis, precise = checked_axis("categorical", axis, logits.ndim), _is_precise("categorical", mode or "low")
    categories, batch = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    if not categories:
        raise refused("categorical", f"logits has shape {logits.shape}, so there is no category to draw")
    shape = batch if shape is None else checked_shape("categorical", shape)
    check_broadcast("categorical", "the other axes of logits have shape", batch, shape)
    leading = len(shape) - len(batch)
    if flag("random.categorical", "replace", replace):
        axis += leading
        noise = gumbels(key, (*shape[:axis], categories, *shape[axis:]), logits.dtype, precise)
        return result(np.argmax(noise + logits, axis))
    if (count := math.prod(shape[:leading])) > categories or shape[leading:] != batch:
        message = f"without replacement, it must end with {batch}, and have at most {categories} draws in front of that"
        raise refused("categorical", f"shape is {shape}; {message}")
    scores = np.moveaxis(logits + gumbels(key, logits.shape, logits.dtype, precise), axis, 0)
    return result(np.argsort(-scores, axis=0, kind="stable")[:count].reshape(shape))


def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Any:
    """A copy of an array with an axis in random order, or for an integer, the range up to it in random order.

    With `independent`, each vector along the axis has an order of its own.
    """
    key, independent = checked_key("permutation", key), flag("random.permutation", "independent", independent)
    values = read("permutation", "x", x)
    axis = checked_axis("permutation", axis, values.ndim or 1)
    if not values.ndim:
        return _order(key, checked_shape("permutation", x, "x"), 0)
    if independent:
        return np.take_along_axis(array(values), _order(key, values.shape, axis), axis)
    return np.take(array(values), _order(key, (values.shape[axis],), 0), axis)


def _floats(function: str, name: str, value: Any, shape: Shape | None = None) -> Any:
    x = checked_parameter(function, name, value, shape)
    if x.dtype not in REAL:
        raise refused(function, f"{name} has dtype {x.dtype}; expected floats")
    return x


def _is_precise(function: str, mode: Any) -> bool:
    if mode not in ("low", "high"):
        raise refused(function, f"mode is {mode!r}; expected 'low' or 'high'")
    return bool(mode == "high")


def _clipped(x: Any, dtype: DType) -> Any:
    """To what the dtype can hold."""
    own, wanted = np.iinfo(x.dtype), np.iinfo(dtype)
    x = np.maximum(x, constant(wanted.min, x.dtype)) if wanted.min > own.min else x
    return np.minimum(x, constant(wanted.max, x.dtype)) if wanted.max < own.max else x


def _below(key: Any, shape: Shape, count: Any) -> Any:
    """Unsigned integers below a count, where 0 stands for all that its dtype has.

    They are the remainders of numbers twice as wide, which leaves little bias towards the small ones.
    """
    dtype = count.dtype
    high, low = (random_bits(each, shape, dtype) for each in split_key(key))
    root = constant(1 << (4 * dtype.itemsize), dtype) % count
    weight = root * root % count  # of the high word
    return np.where(count == constant(0, dtype), low, (high % count * weight + low % count) % count)


def _order(key: Any, shape: Shape, axis: int) -> Any:
    """It sorts by random numbers of 32 bits, as often as it takes to make a tie in every round unlikely."""
    rounds = math.ceil(3 * math.log(max(math.prod(shape), 1)) / math.log(2**32 - 1))
    order = None
    for _ in range(rounds):
        key, subkey = split_key(key)
        moves = np.argsort(random_bits(subkey, shape, UINT32), axis=axis, kind="stable")
        order = moves if order is None else np.take_along_axis(order, moves, axis)
    return positions(shape, INT64) if order is None else order
