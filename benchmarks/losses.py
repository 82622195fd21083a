"""The ten losses of the whole-loss benchmark, each written once for NumPy, JAX and PyTorch.

`xp` is the library's namespace, with `logsumexp(x, axis)`, `solve_lower(a, b)`, `eye_like(n, x)` and `relu(x)` added.
The gradient is taken in the first array. The others are data, already held or on the device.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    loss: Callable
    arrays: list[np.ndarray]
    needs_gradient: bool = True  # or else the function takes its own derivatives


class Sizes(NamedTuple):
    """Chooses the length of a problem's long axis. The lengths for a GPU fill an H100."""

    device: str
    scale: float

    def __call__(self, cpu: int, cuda: int) -> int:
        return max(2, round(self.scale * (cpu if self.device == "cpu" else cuda)))


def gp_cholesky(xp, theta, x, y):
    z = x / xp.exp(theta[1:-1])
    half = (z**2).sum(axis=1) / 2
    k = xp.exp(theta[0]) * xp.exp(z @ z.T - half - half[:, None]) + xp.exp(theta[-1]) * xp.eye_like(len(y), x)
    factor = xp.linalg.cholesky(k)
    white = xp.solve_lower(factor, y)
    return white @ white / 2 + xp.log(xp.diag(factor)).sum()


def gp_textbook(xp, theta, x, y):
    squares = (((x[:, None] - x[None]) / xp.exp(theta[1:-1])) ** 2).sum(axis=-1)
    k = xp.exp(theta[0] - squares / 2) + xp.exp(theta[-1]) * xp.eye_like(len(y), x)
    return y @ xp.linalg.solve(k, y) + xp.linalg.slogdet(k)[1]


def logistic(xp, w, x, y):
    score = x @ w
    return (xp.logaddexp(0 * score, score) - y * score).mean()


def mlp(xp, w, x, one_hot):
    first, second = w[: 64 * 128].reshape(64, 128), w[64 * 128 :].reshape(128, 10)
    score = xp.tanh(x @ first) @ second
    return (xp.logsumexp(score, 1) - (score * one_hot).sum(axis=1)).mean()


def lennard_jones(xp, points):
    same = xp.eye_like(len(points), points)
    sixth = 1 / (((points[:, None] - points[None]) ** 2).sum(axis=-1) + same) ** 3
    return ((sixth * sixth - sixth) * (1 - same)).sum()


def mixture(xp, theta, x):
    mean, log_scale = theta[0], theta[1]
    z = (x[:, None] - mean) / xp.exp(log_scale)
    return -xp.logsumexp(-0.5 * (z**2).sum(axis=-1) - log_scale.sum(axis=-1), 1).mean()


def projection(xp, w, x):
    return -((x @ xp.linalg.qr(w)[0]) ** 2).sum()


def diffusion(xp, rates, u, target):
    for _ in range(8):
        middle = u[1:-1, 1:-1]
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle
        u = middle + rates[0] * laplacian + rates[1] * middle * (1 - middle)
    return ((u - target) ** 2).mean()


def mixed_effects(xp, root, z, y):
    """Many groups, each with a small covariance of its own."""
    loadings = z @ root
    covariance = loadings @ loadings.mT + xp.eye_like(z.shape[1], z)
    return (xp.linalg.slogdet(covariance)[1] + (y * xp.linalg.solve(covariance, y)).sum(axis=(1, 2))).mean()


def kalman(xp, theta, observations):
    """A Python loop over tiny matrices."""
    move, noise = theta[0], theta[1] @ theta[1].T
    mean, spread, total = 0 * observations[0], noise, 0
    for seen in observations:
        mean, spread = move @ mean, move @ spread @ move.T + noise
        innovation, error = spread + xp.eye_like(4, theta), seen - mean
        precision = xp.linalg.inv(innovation)
        total = total + error @ precision @ error + xp.linalg.slogdet(innovation)[1]
        gain = spread @ precision
        mean, spread = mean + gain @ error, spread - gain @ spread
    return total


LOSSES = [
    gp_cholesky,
    gp_textbook,
    logistic,
    mlp,
    lennard_jones,
    mixture,
    projection,
    diffusion,
    mixed_effects,
    kalman,
]


def problems(size: Sizes) -> Iterator[Problem]:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal

    def single(*shape):
        return normal(shape, np.float32)

    n = size(2000, 12_288)
    yield Problem(gp_cholesky, [np.zeros(12), normal((n, 10)), normal(n)])
    n = size(1500, 8192)
    yield Problem(gp_textbook, [np.zeros(6), normal((n, 4)), normal(n)])
    n = size(1_000_000, 16_000_000)
    yield Problem(logistic, [single(50) / 10, single(n, 50), (single(n) > 0).astype(np.float32)])
    n, classes = size(32_768, 2_097_152), np.eye(10, dtype=np.float32)
    yield Problem(mlp, [single(74 * 128) / 10, single(n, 64), classes[rng.integers(0, 10, n)]])
    n = size(2000, 12_288)
    yield Problem(lennard_jones, [10 * normal((n, 3))])
    n = size(50_000, 1_000_000)
    yield Problem(mixture, [0.3 * normal((2, 16, 16)), normal((n, 16))])
    n = size(200_000, 4_000_000)
    yield Problem(projection, [normal((64, 8)), normal((n, 64))])
    n = size(1024, 8192)
    yield Problem(diffusion, [np.float32([0.1, 0.05]), rng.random((n + 16, n + 16), np.float32), single(n, n)])
    n = size(50_000, 2_000_000)
    yield Problem(mixed_effects, [normal((3, 3)), normal((n, 5, 3)), normal((n, 5, 1))])
    n = size(100, 100)
    yield Problem(kalman, [0.3 * normal((2, 4, 4)), normal((n, 4))])
