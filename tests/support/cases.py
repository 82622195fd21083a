"""Losses at which differentiation often goes wrong, with their right gradients.

Each takes the array library as `xp`, so that `scripts/compare-cases` can run it in PyTorch and JAX too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

NAN = math.nan


class Case(NamedTuple):
    text: str  # as the docs show it
    loss: Callable
    x: object
    right: object
    dtype: str = "float64"
    tolerance: float = 2e-6

    @property
    def array(self):
        return np.asarray(self.x, self.dtype)


def _data(xp, x, values):
    return xp.asarray(values, dtype=x.dtype)


def _matern(xp, length):
    r = xp.sqrt(_data(xp, length, [[0, 4], [4, 0]]) / length**2)
    return xp.sum((1 + r) * xp.exp(-r))


def _hill(xp, k):
    u = (_data(xp, k, [0, 2]) / k) ** 0.7
    return xp.sum(u / (1 + u))


def _lower(xp, p):
    return xp.sum(xp.linalg.cholesky(xp.stack([xp.stack([p[0], xp.zeros_like(p[0])]), p[1:]])))


def _distances(xp, x):
    return xp.sum(xp.sqrt(xp.sum((x[:, None] - x) ** 2, -1)))


def _spread(xp, x):
    return xp.std(x, correction=0)


def _norm(xp, x):
    return xp.linalg.norm(x, 20)


SINGLE = "float32"
# The textbook's rules give a finite gradient that is wrong.
WRONG = [
    Case("-log(1 / (1 + exp(-x)))", lambda xp, x: -xp.log(1 / (1 + xp.exp(-x))), -60, -1, SINGLE),
    Case("-log((1 + exp(-x)) ** -1)", lambda xp, x: -xp.log((1 + xp.exp(-x)) ** -1), -60, -1, SINGLE),
    Case(
        "-log(exp(x)[0] / sum(exp(x)))", lambda xp, x: -xp.log(xp.exp(x)[0] / xp.exp(x).sum()), [0, 60], [-1, 1], SINGLE
    ),
    Case("std(x)", _spread, [1e-24, 3e-24], [-0.5, 0.5], SINGLE),
    Case("std(x)", _spread, [0, 600], [-0.5, 0.5], "float16"),
    Case("norm(x, 20)", _norm, [1e-3, 2e-3], [1.9073469e-6, 0.9999991], SINGLE),
    Case("norm(x, 20)", _norm, [100, 200], [1.9073469e-6, 0.9999991], SINGLE),
    Case("sum(tanh(x))", lambda xp, x: xp.tanh(x).sum(), [8, 12], [4.5014060e-7, 1.5100538e-10], SINGLE),
    Case(
        "mean(ones((2_000_000, 2)) @ x)",
        lambda xp, x: xp.mean(_data(xp, x, np.ones((2_000_000, 2))) @ x),
        [1, 1],
        [1, 1],
        SINGLE,
        1e-5,
    ),
    Case("clip(x, 1, 1)", lambda xp, x: xp.clip(x, 1, 1), 1, 0),
    Case("abs(x)", lambda xp, z: abs(z), 3e38 + 3e38j, (1 + 1j) / math.sqrt(2), "complex64"),
    Case("abs(x)", lambda xp, z: abs(z), 3e-40 + 4e-40j, 0.6 + 0.8j, "complex64", 1e-5),
    Case("sum(cholesky([[x[0], 0], [x[1], x[2]]]))", _lower, [4, 2, 5], [0.1875, 0.25, 0.25]),
    Case("sum(cholesky([[x[0], 0], [x[1], x[2]]]))", _lower, [4, 0, 4], [0.25, 0.5, 0.25]),
]
# They give NaN, from an element that has no part in the loss.
NOT_A_NUMBER = [
    Case(
        "sum(where(x > 1, sqrt(x - 1), 3 * x))",
        lambda xp, x: xp.where(x > 1, xp.sqrt(x - 1), 3 * x).sum(),
        [0.5, 5],
        [3, 0.25],
    ),
    Case(
        "sum(where(x > 20, x, log1p(exp(x))))",
        lambda xp, x: xp.where(x > 20, x, xp.log1p(xp.exp(x))).sum(),
        [0, 120],
        [0.5, 1],
        SINGLE,
    ),
    Case("(x / [4, 0])[0]", lambda xp, x: (x / _data(xp, x, [4, 0]))[0], 3, 0.25),
    Case("nanmean((x - [1, nan]) ** 2)", lambda xp, x: xp.nanmean((x - _data(xp, x, [1, NAN])) ** 2), 3, 4),
    Case(
        "nansum([[1, 2], [nan, 1]] @ x)", lambda xp, x: xp.nansum(_data(xp, x, [[1, 2], [NAN, 1]]) @ x), [5, 7], [1, 2]
    ),
    Case("trace(log(x))", lambda xp, x: xp.trace(xp.log(x)), [[2, 0], [0, 4]], [[0.5, 0], [0, 0.25]]),
    Case("max(log(x))", lambda xp, x: xp.max(xp.log(x)), [0, 2], [0, 0.5]),
    Case("sum(clip(exp(x), 0, 9))", lambda xp, x: xp.clip(xp.exp(x), 0, 9).sum(), [0, 800], [1, 0]),
    Case("sum((1 + r) * exp(-r)), r = sqrt([[0, 4], [4, 0]] / x**2)", _matern, 2, math.exp(-1)),
    Case("sum(u / (1 + u)), u = ([0, 2] / x) ** 0.7", _hill, 2, -0.0875),
    Case("sum(sqrt((x[:, None] - x) ** 2))", lambda xp, x: xp.sqrt((x[:, None] - x) ** 2).sum(), [0, 3], [-2, 2]),
    Case("sum(sqrt(sum((x[:, None] - x) ** 2, -1)))", _distances, [[0, 0], [3, 4]], [[-1.2, -1.6], [1.2, 1.6]]),
    Case("sum(1 / (1 + exp(-x)))", lambda xp, x: (1 / (1 + xp.exp(-x))).sum(), [-95, 0], [0, 0.25], SINGLE),
]
CASES = WRONG + NOT_A_NUMBER


def is_right(case, gradient):
    return np.allclose(gradient, case.right, rtol=case.tolerance, atol=1e-40)
