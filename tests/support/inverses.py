"""A call of `inverse_grad` of any size, whose result is exact and shows a wrong transpose."""

import numpy as np


def lopsided(n, dtype=np.float64):
    """Small whole numbers, on the diagonal and in blocks far from it. It does not commute with its transpose."""
    return (np.eye(n) + np.roll(np.diag(1 + np.arange(n) % 3), n // 3 + 1, axis=1)).astype(dtype)


def is_inverse_grad(dx, y, g=None):
    """The cotangent is `y` unless it is given."""
    return np.array_equal(dx, -y.swapaxes(-1, -2) @ (y if g is None else g) @ y.swapaxes(-1, -2))
