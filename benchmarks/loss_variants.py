"""Other losses of the same kinds as the ten, with other sizes and spellings. They must gain as much."""

from collections.abc import Iterator

import numpy as np

from losses import Problem, Sizes


def gp_two_solves(xp, theta, x, y):
    """A Matérn kernel, and a general solver on the Cholesky factor."""
    r = xp.sqrt(3 * ((x[:, None, :] - x[None, :, :]) ** 2).sum(axis=2) + 1e-12) * xp.exp(-theta[1])
    k = xp.exp(theta[0]) * (1 + r) * xp.exp(-r) + xp.exp(theta[2]) * xp.eye_like(len(y), x)
    factor = xp.linalg.cholesky(k)
    alpha = xp.linalg.solve(factor.T, xp.linalg.solve(factor, y))
    return 0.5 * (y * alpha).sum() + xp.log(factor.diagonal()).sum()


def softmax_regression(xp, w, x, one_hot):
    logits = x @ w.T
    log_probabilities = logits - xp.logsumexp(logits, 1)[:, None]
    return -(one_hot * log_probabilities).sum() / len(x) + 1e-3 * (w * w).sum()


def relu_network(xp, w, x, y):
    """Each layer takes a block of rows from `w`, and the last row of the block is its bias."""
    hidden = xp.relu(x @ w[:20] + w[20])
    hidden = xp.relu(hidden @ w[21:69] + w[69])
    return ((hidden @ w[70] + w[71, 0] - y) ** 2).mean()


def coulomb(xp, points, charges):
    """Softened charges in a plane, one coordinate at a time."""
    dx, dy = points[:, 0, None] - points[:, 0], points[:, 1, None] - points[:, 1]
    return (xp.outer(charges, charges) / xp.sqrt(dx * dx + dy * dy + 0.01)).sum() / 2


def soft_k_means(xp, centres, x):
    distances = ((x[:, None, :] - centres[None]) ** 2).sum(axis=2)
    weights = xp.exp(-distances / 4)
    return (weights / weights.sum(axis=1, keepdims=True) * distances).sum(axis=1).mean()


def wave(xp, theta, u, target):
    """Leapfrog steps of a damped wave on a line."""
    before = u
    for _ in range(12):
        middle = u[1:-1]
        curvature = u[:-2] - 2 * middle + u[2:]
        before, u = middle, middle + (1 - theta[1]) * (middle - before[1:-1]) + theta[0] ** 2 * curvature
    return ((u - target) ** 2).sum()


def batched_cholesky(xp, root, noise, y):
    """The likelihood of points in space, each with a measurement error of its own."""
    factor = xp.linalg.cholesky(root @ root.T + noise[:, :, None] * xp.eye_like(3, noise))
    white = xp.linalg.solve(factor, y)
    return (white**2).sum() / 2 + xp.log(factor.diagonal(0, 1, 2)).sum()


def rnn(xp, w, inputs, targets):
    state, total = xp.tanh(inputs[0] @ w[16:20]), 0
    for step in range(1, len(inputs)):
        state = xp.tanh(state @ w[:16] + inputs[step] @ w[16:20] + w[20])
        total = total + ((state @ w[21] - targets[step]) ** 2).mean()
    return total


LOSSES = [gp_two_solves, softmax_regression, relu_network, coulomb, soft_k_means, wave, batched_cholesky, rnn]


def problems(size: Sizes) -> Iterator[Problem]:
    rng = np.random.default_rng(1)
    normal = rng.standard_normal

    def single(*shape):
        return normal(shape, np.float32)

    n = size(1300, 9000)
    yield Problem(gp_two_solves, [np.array([0.1, 0.3, -1.0]), normal((n, 3)), normal(n)])
    n, classes = size(300_000, 10_000_000), np.eye(7, dtype=np.float32)
    yield Problem(softmax_regression, [single(7, 37) / 10, single(n, 37), classes[rng.integers(0, 7, n)]])
    n = size(60_000, 3_000_000)
    yield Problem(relu_network, [normal((72, 48)) / 7, normal((n, 20)), normal(n)])
    n = size(3001, 20_001)
    yield Problem(coulomb, [5 * single(n, 2), rng.random(n, np.float32)])
    n = size(120_000, 4_000_000)
    yield Problem(soft_k_means, [single(12, 5), single(n, 5)])
    n = size(700_000, 30_000_000)
    yield Problem(wave, [np.array([0.6, 0.02]), normal(n + 24), normal(n)])
    n = size(90_000, 3_000_000)
    yield Problem(batched_cholesky, [normal((3, 3)), 0.5 + rng.random((n, 3)), normal((n, 3, 1))])
    n = size(64, 262_144)
    yield Problem(rnn, [single(22, 16) / 4, single(30, n, 4), single(30, n)])
