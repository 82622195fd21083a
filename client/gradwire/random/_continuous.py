"""Draws of floats. They are float64 unless a dtype is given."""

import math
from typing import Any

import numpy as np

from gradwire.random._arrays import applied, array, constant, result
from gradwire.random._checks import checked_dtype, checked_key, checked_parameter, checked_shape
from gradwire.random._generator import random_bits, split_key
from gradwire_graph.checks import Shape
from gradwire_graph.ops.discrete import Bitcast
from gradwire_graph.ops.randomness import ToNormal
from gradwire_proto.dtypes import BFLOAT16, FLOAT32, FLOAT64, INEXACT, REAL, DType, compute_dtype, epsilon, real_dtype


def uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0) -> Any:
    """Uniform from `minval` up to `maxval`. Both broadcast to the shape, and have gradients."""
    key, shape = checked_key("uniform", key), checked_shape("uniform", shape)
    dtype = checked_dtype("uniform", dtype, FLOAT64, REAL)
    low = array(checked_parameter("uniform", "minval", minval, shape), dtype)
    high = array(checked_parameter("uniform", "maxval", maxval, shape), dtype)
    return result(np.maximum(low, fractions(key, shape, dtype) * (high - low) + low))


def normal(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """Standard normal. The two parts of a complex draw have a variance of ½ each."""
    key, shape = checked_key("normal", key), checked_shape("normal", shape)
    dtype = checked_dtype("normal", dtype, FLOAT64, INEXACT)
    if dtype in REAL:
        return result(_normals(key, shape, dtype))
    real, imag = (array(_normals(each, shape, real_dtype(dtype)), dtype) for each in split_key(key))
    return result((real + imag * constant(1j, dtype)) * constant(math.sqrt(0.5), dtype))


def exponential(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """Exponential, with a mean of 1."""
    key, shape = checked_key("exponential", key), checked_shape("exponential", shape)
    return result(-np.log1p(-fractions(key, shape, checked_dtype("exponential", dtype, FLOAT64, REAL))))


def fractions(key: Any, shape: Shape, dtype: DType) -> Any:
    """Uniform on [0, 1). Random bits are the digits of a number from 1 up to 2, and then the 1 is taken away."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    drawn = np.dtype(np.uint8) if dtype == BFLOAT16 else unsigned
    spare = 8 * drawn.itemsize - round(-math.log2(epsilon(dtype)))  # the bits beyond those of the mantissa
    digits = array(random_bits(key, shape, drawn), unsigned) >> constant(spare, unsigned)
    one = constant(np.ones((), dtype).view(unsigned), unsigned)
    return applied(Bitcast(dtype), digits | one) - constant(1, dtype)


def gumbels(key: Any, shape: Shape, dtype: DType, precise: bool) -> Any:
    """The largest of some logits plus these is a draw from their distribution."""
    tiny = constant(np.finfo(FLOAT32 if dtype == BFLOAT16 else dtype).tiny, dtype)
    if not precise:
        return -np.log(-np.log(fractions(key, shape, dtype) + tiny))
    coarse, fine = fractions(key, (2, *shape), dtype)
    x = np.where(coarse >= constant(0.5, dtype), coarse, coarse + fine * constant(epsilon(dtype), dtype) + tiny)
    return -np.log(-np.log1p(-x))


def _normals(key: Any, shape: Shape, dtype: DType) -> Any:
    just_above_minus_one = constant(epsilon(dtype) / 2 - 1, dtype)
    x = fractions(key, shape, dtype) * constant(2, dtype) + just_above_minus_one
    return array(applied(ToNormal(), array(x, compute_dtype(dtype))), dtype)
