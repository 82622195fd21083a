"""Textbook algorithms that step through a whole stack at once, so that Python's cost is shared by its matrices.

Here the batch axis comes last, which makes it the inner loop of every NumPy call. These algorithms divide by their
pivots, where BLAS multiplies by reciprocals that may overflow, so they also serve matrices with subnormal pivots.
"""

import numpy as np

from gradwire_proto.dtypes import Array

MAX_ORDER = 16
_LEAST_PIVOT = {char: 2 * np.finfo(char).tiny for char in "fd"}


def suits(stack: Array) -> bool:
    """Whether this is faster than a call to LAPACK for each matrix."""
    count, n, _ = stack.shape
    return bool(n <= MAX_ORDER and count > 8 * n)


def batch_last(stack: Array) -> Array:
    """A view with the batch axis last."""
    return stack.transpose(1, 2, 0)


def has_subnormal(stack: Array) -> bool:
    """Whether any pivot is too small for BLAS to divide by, but is not zero."""
    sizes = np.abs(stack.diagonal(0, 1, 2))
    return bool(np.count_nonzero(sizes[sizes < _LEAST_PIVOT[sizes.dtype.char]]))


def lu(a: Array) -> Array:
    """Factorise in place by Crout's method, and return the row swapped with each row. Matrices may be tall."""
    _, n, count = a.shape
    items, swaps = np.arange(count), np.empty((n, count), np.int32)
    for k in range(n):
        column = a[k:, k]
        if k:
            column -= np.einsum("ijc,jc->ic", a[k:, :k], a[:k, k])
        if len(column) == 1:
            swaps[k] = k
            break
        sizes = np.abs(column.real) + np.abs(column.imag) if a.dtype.kind == "c" else np.abs(column)  # as in LAPACK
        swaps[k] = rows = k + sizes.argmax(axis=0)
        swap_rows(a, k, rows, items)
        _divide(column[1:], np.where(column[0] == 0, 1, column[0]))
        if k:
            a[k, k + 1 :] -= np.einsum("jc,jic->ic", a[k, :k], a[:k, k + 1 :])
    return swaps


def swap_rows(a: Array, row: int, others: Array, items: Array) -> None:
    """In each item, swap one row with that item's other row."""
    chosen = a[others, ..., items]
    a[others, ..., items] = a[row].T
    a[row] = chosen.T


def cholesky(a: Array) -> None:
    """Factorise the lower triangles in place. The first minor that is not positive leaves a pivot that is not."""
    for k in range(len(a)):
        column = a[k:, k]
        if k:
            column -= np.einsum("ijc,jc->ic", a[k:, :k], a[k, :k].conj())
        column[0] = pivots = np.sqrt(column[0].real)
        column[1:] /= pivots
        a[k, k + 1 :] = 0


def substitute(t: Array, x: Array, lower: bool, adjoint: bool, unit: bool) -> None:
    """x ← t⁻¹ x or t⁻ᴴ x."""
    n = len(t)
    forward = lower != adjoint
    for k in range(n) if forward else reversed(range(n)):
        row, known = t[:, k].conj() if adjoint else t[k], slice(0, k) if forward else slice(k + 1, n)
        if known.start < known.stop:
            x[k] -= np.einsum("jc,jic->ic", row[known], x[known])
        if not unit:
            _divide(x[k], row[k])


def _divide(x: Array, pivots: Array) -> None:
    if x.dtype.kind == "c":
        # NumPy divides complex numbers by way of a reciprocal too, so subnormal pivots are scaled up first.
        small = np.abs(pivots) < _LEAST_PIVOT[x.real.dtype.char]
        if small.any():
            scale = np.where(small, 4 / np.finfo(x.dtype).eps, 1)
            x *= scale
            pivots = pivots * scale
    x /= pivots
