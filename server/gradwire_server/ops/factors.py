"""Factorisations and what is solved with them, for the gradients and for programs' forward passes.

A matrix that holds NaN or inf is never a fault: its result is NaN.
"""

import math
from typing import NamedTuple

import numpy as np

from gradwire_proto import dtypes
from gradwire_server.ops import product
from gradwire_server.ops.base import Primitives, Stack, widen


class LU(NamedTuple):
    """a[order] = L U, with both factors in `packed`."""

    packed: Stack
    order: Stack  # (count, n) indices of rows
    odd: Stack  # whether that order is an odd permutation
    finite: Stack

    @classmethod
    def of(cls, be: Primitives, a: Stack) -> "LU":
        return cls(*be.lu(a), is_finite(be, a))

    def faults(self, be: Primitives) -> Stack:
        return zero_pivots(be, self.packed, self.finite)

    def solve(self, be: Primitives, b: Stack, *, adjoint: bool = False) -> Stack:
        """a⁻¹ b, or a⁻ᴴ b."""
        if adjoint:
            x = be.solve_triangular(self.packed, b, lower=False, adjoint=True)
            x = self.unpermute(be, be.solve_triangular(self.packed, x, lower=True, adjoint=True, unit=True))
        else:
            x = be.xp.take_along_axis(b, self.order[:, :, None], 1)
            x = be.solve_triangular(self.packed, x, lower=True, unit=True)
            x = be.solve_triangular(self.packed, x, lower=False)
        return or_nan(be, self.finite, x)

    def inverse(self, be: Primitives, *, adjoint: bool = False) -> Stack:
        return self.solve(be, identity(be, self.packed), adjoint=adjoint)

    def unpermute(self, be: Primitives, rows: Stack) -> Stack:
        return be.xp.take_along_axis(rows, be.xp.argsort(self.order, axis=1)[:, :, None], 1)

    def scaled_det(self, be: Primitives) -> tuple[Stack, Stack]:
        """The determinant in double precision, as a mantissa and a power of two, each of shape (count, 1, 1)."""
        pivots = widen(be, self.packed.diagonal(0, 1, 2))[:, :, None]
        mantissa, exponent = product.multiply_all(be.xp, *product.split(be.xp, pivots))
        return or_nan(be, self.finite, be.xp.where(self.odd[:, None, None], -mantissa, mantissa)), exponent

    def det(self, be: Primitives) -> Stack:
        return be.cast(product.scale(be.xp, *self.scaled_det(be))[:, 0, 0], self.packed.dtype)

    def slogdet(self, be: Primitives) -> tuple[Stack, Stack]:
        xp, dtype = be.xp, self.packed.dtype
        mantissa, exponent = (each[:, 0, 0] for each in self.scaled_det(be))
        size = xp.abs(mantissa)
        # Near 1 the determinant itself gives the more exact logarithm.
        small = xp.abs(exponent) < 512
        log = xp.log(product.scale(xp, size, xp.where(small, exponent, 0))) + xp.where(small, 0, exponent) * math.log(2)
        return be.cast(xp.where(size == 0, 0, mantissa / size), dtype), be.cast(log, dtypes.real_dtype(dtype))


def cholesky(be: Primitives, a: Stack) -> tuple[Stack, Stack]:
    """The lower factor, and for each matrix the order of its first minor that is not positive, or 0."""
    factor, faults = be.cholesky(a)
    finite = is_finite(be, a, lower=True)
    return or_nan(be, finite, factor), be.xp.where(finite, faults, 0)


def solve_triangular(be: Primitives, a: Stack, b: Stack, lower: bool, adjoint: bool = False) -> tuple[Stack, Stack]:
    """The solution and the faults."""
    finite = is_finite(be, a, lower=lower)
    return or_nan(be, finite, be.solve_triangular(a, b, lower=lower, adjoint=adjoint)), zero_pivots(be, a, finite)


def zero_pivots(be: Primitives, triangle: Stack, finite: Stack | None = None) -> Stack:
    """For each matrix, one more than the index of the first zero on its diagonal, or 0."""
    xp, zero = be.xp, widen(be, triangle.diagonal(0, 1, 2)) == 0
    found = xp.any(zero, axis=1)
    return xp.where(found if finite is None else found & finite, xp.argmax(zero, axis=1) + 1, 0)


def is_finite(be: Primitives, a: Stack, *, lower: bool | None = None) -> Stack:
    """For each matrix, whether all its cells are, or all of one triangle."""
    fine = be.elementwise("isfinite", a)
    if lower is not None:
        fine = fine | ~triangle(be, a.shape[1], lower)
    return be.xp.all(fine, axis=(1, 2))


def triangle(be: Primitives, n: int, lower: bool) -> Stack:
    rows, columns = be.xp.arange(n)[:, None], be.xp.arange(n)
    return columns <= rows if lower else rows <= columns


def identity(be: Primitives, like: Stack) -> Stack:
    return be.xp.broadcast_to(be.cast(be.xp.eye(like.shape[1]), like.dtype), like.shape)


def or_nan(be: Primitives, finite: Stack, values: Stack) -> Stack:
    return be.elementwise("where", finite[:, None, None], values, be.xp.full((), np.nan, values.dtype))


def adjoint(be: Primitives, a: Stack) -> Stack:
    """As a new array."""
    return be.copy((be.elementwise("conjugate", a) if a.dtype.kind == "c" else a).swapaxes(1, 2))


def which_matrix(batch: tuple[int, ...], item: int) -> str:
    return f"matrix {list(map(int, np.unravel_index(item, batch)))}" if batch else "the matrix"


def singular(batch: tuple[int, ...], item: int, fault: int) -> str:
    return f"{which_matrix(batch, item)} is singular: pivot {fault - 1} is zero"


def not_positive(batch: tuple[int, ...], item: int, fault: int) -> str:
    return f"{which_matrix(batch, item)} is not positive definite: its leading {fault}×{fault} block is not"
