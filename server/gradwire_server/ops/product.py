"""The gradient of a product: g·conj(product of the other cells), wherever that can be represented.

Partial products may overflow or underflow when the answer does not, so numbers are carried as a
mantissa and a power of two. Zeros, infinities and NaNs are left out of the product and counted.
"""

import math
from typing import Any

import numpy as np

from gradwire_server.ops.base import Stack

# This many mantissas, each between 1/2 and √2 in size, multiply without leaving a double's range.
_BLOCK = 512
# Any mantissa times a larger power of two than this is 0 or inf.
_MAX_EXPONENT = 4096


def prod_grad(xp: Any, x: Stack, g: Stack) -> Stack:
    is_complex = x.dtype.kind == "c"
    zero = x == 0
    # A complex infinity has no sign to carry into a product.
    nan = ~xp.isfinite(x) if is_complex else xp.isnan(x)
    inf = ~xp.isfinite(x) & ~nan
    regular = xp.where(zero | nan, 1, x if is_complex else xp.where(inf, xp.sign(x), x))

    mantissa, exponent = split(xp, xp.conj(regular))
    total, total_exponent = multiply_all(xp, mantissa, exponent)
    g, g_exponent = split(xp, g)
    others = g * total / mantissa
    dx = scale(xp, others, total_exponent + g_exponent - exponent)

    for cells, value in ((zero, 0.0), (inf, math.inf), (nan, math.nan)):
        among_others = xp.sum(cells, axis=1, keepdims=True) > cells
        others = xp.where(among_others, others * value, others)
        dx = xp.where(among_others, others, dx)
    return dx


def multiply_all(xp: Any, mantissa: Stack, exponent: Stack) -> tuple[Stack, Stack]:
    total_exponent = xp.sum(exponent, axis=1, keepdims=True)
    while (length := mantissa.shape[1]) > 1:
        count, _, inner = mantissa.shape
        block = min(length, _BLOCK)
        padding = xp.ones((count, -length % block, inner), mantissa.dtype)
        blocks = xp.concatenate([mantissa, padding], axis=1).reshape(count, -1, block, inner)
        mantissa, exponent = split(xp, xp.prod(blocks, axis=2))
        total_exponent = total_exponent + xp.sum(exponent, axis=1, keepdims=True)
    return mantissa, total_exponent


def split(xp: Any, a: Stack) -> tuple[Stack, Stack]:
    """A mantissa and a power of two."""
    size = xp.maximum(xp.abs(a.real), xp.abs(a.imag)) if a.dtype.kind == "c" else a
    exponent = xp.where(xp.isfinite(size), xp.frexp(size)[1], 0).astype(np.int64)
    return scale(xp, a, -exponent), exponent


def scale(xp: Any, a: Stack, exponent: Stack) -> Stack:
    exponent = xp.clip(exponent, -_MAX_EXPONENT, _MAX_EXPONENT).astype(np.int32)
    if a.dtype.kind != "c":
        return xp.ldexp(a, exponent)
    scaled = xp.empty(a.shape, a.dtype)
    scaled.real, scaled.imag = xp.ldexp(a.real, exponent), xp.ldexp(a.imag, exponent)
    return scaled
