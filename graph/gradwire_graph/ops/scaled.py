"""Numbers as a mantissa and a power of two, for products whose partial results would overflow or underflow."""

import functools
import math

import numpy as np

from gradwire_graph.checks import Shape
from gradwire_graph.graph import Node, apply, where
from gradwire_graph.ops.discrete import Bitcast
from gradwire_graph.ops.elementwise import Cast, Exponent, Ldexp, Mantissa, clip, largest_part, partwise
from gradwire_graph.ops.gradient_op import in_double
from gradwire_graph.ops.shape_ops import Concatenate
from gradwire_proto.dtypes import INT32, INT64, DType

# This many mantissas, each between 1/2 and √2 in size, multiply without leaving float64's range.
_MAX_FACTORS = 1000
# More are multiplied in blocks of up to this many.
_MAX_BLOCK = 256
# Each length up to this has kernels of its own. So there are more blocks than this, and any rest is longer.
_MAX_UNROLLED = 16
# Any mantissa times a larger power of two than this is 0 or inf.
_MAX_POWER = 4096


def is_regular(x: Node) -> Node:
    """Whether it is finite and not zero."""
    return apply("isfinite", x) & ~x.equals(0)


def split(x: Node) -> tuple[Node, Node]:
    """The mantissa and the power. Zero, infinity and NaN are their own mantissas."""
    power = Exponent()(largest_part(x))
    if x.is_complex:
        return partwise(lambda part: Ldexp()(part, -power), x), power
    return where(is_regular(x), Mantissa()(x), x), power


def scale(x: Node, power: Node) -> Node:
    power = clip(power, -_MAX_POWER, _MAX_POWER).astype(INT32)
    return partwise(lambda part: Ldexp()(part, power), x)


def two_to(power: Node, dtype: DType) -> Node:
    """It is far cheaper than `scale`, but the result must be a normal number."""
    info = np.finfo(dtype)
    field = (power + (info.maxexp - 1)).astype(np.dtype(f"i{dtype.itemsize}"))
    return Bitcast(dtype)(field * (1 << info.nmant))


def regular_product(x: Node, axes: Shape) -> tuple[Node, Node]:
    """The product over some axes, which are kept, as a mantissa in double precision and a power.

    Zeros, infinities and NaNs are left out, but for the sign of a real infinity. In single precision a long product
    would lose a digit for every hundredfold of its length.
    """
    if math.prod(x.shape[axis] for axis in axes) <= _MAX_FACTORS:
        product, power = _product_of_mantissas(x, axes)
        mantissa, carry = split(product)
        return mantissa, power + carry
    shorter, powers = _shortened(x, max(axes, key=x.shape.__getitem__))
    mantissa, power = regular_product(shorter, axes)
    return mantissa, power.astype(INT64) + powers.astype(INT64).reduce("sum", *axes, keepdims=True)


def scaled_product(x: Node) -> tuple[Node, Node]:
    """The product of all the elements along the last axis, as a mantissa in x's dtype and an int64 power."""
    mantissa, power = (each.reshape(x.shape[:-1]) for each in regular_product(x, (len(x.shape) - 1,)))
    left_out = where(is_regular(x), 1, largest_part(x)).reduce("prod", -1)
    return partwise(lambda part: part * left_out, mantissa.astype(x.dtype)), power.astype(INT64)


def _product_of_mantissas(x: Node, axes: Shape) -> tuple[Node, Node]:
    if x.is_complex:
        mantissas, powers = split(in_double(where(is_regular(x), x, 1)))
        mantissas = functools.reduce(_padded_with_ones, axes, mantissas)
    else:
        mantissas, powers = in_double(Mantissa()(x)), Exponent()(x)
    return mantissas.reduce("prod", *axes, keepdims=True), powers.reduce("sum", *axes, keepdims=True)


def _padded_with_ones(x: Node, axis: int) -> Node:
    """A complex product is taken by halves, so a long one shares its kernels only if its length is a power of two."""
    length = x.shape[axis]
    padding = (1 << (length - 1).bit_length()) - length
    if length <= _MAX_UNROLLED or not padding:
        return x
    return Concatenate(axis)(x, x.graph.full((*x.shape[:axis], padding, *x.shape[axis + 1 :]), 1, x.dtype))


def _shortened(x: Node, axis: int) -> tuple[Node, Node]:
    """An array with fewer factors along an axis, and the powers that have been taken out of them.

    Each block of factors becomes one. So 2,000 become 30 products of 64, followed by the last 80 as they are.
    """
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if length <= _MAX_FACTORS:
        return _product_of_mantissas(x, (axis,))
    block = min(_MAX_BLOCK, 1 << (length // (_MAX_UNROLLED + 2)).bit_length() - 1)
    blocks = length // block - 1 if length % block else length // block
    source = x.inputs[0] if isinstance(x.op, Cast) else x  # a cast would have to be stored, to be reshaped
    whole_blocks = source.part(axis, 0, blocks * block).reshape((*before, blocks, block, *after)).astype(x.dtype)
    products, powers = (
        each.reshape((*before, blocks, *after)) for each in _product_of_mantissas(whole_blocks, (axis + 1,))
    )
    if length % block:
        products = Concatenate(axis)(products, in_double(x.part(axis, blocks * block, length)))
    return products, powers
