"""The rows of the loss benchmark that use transforms, each written once for gradwire and JAX.

Here `xp` also has the transforms. Each function takes its own derivatives, and gives a tuple of arrays.
"""

from collections.abc import Iterator

import numpy as np

from losses import Problem, Sizes, logistic

ADAM_STEPS = 200


def kalman_scan(xp, theta, observations):
    def likelihood(theta):
        move, noise = theta[0], theta[1] @ theta[1].T

        def update(state, seen):
            mean, spread = move @ state[0], move @ state[1] @ move.T + noise
            innovation, error = spread + xp.eye_like(4, theta), seen - mean
            precision = xp.linalg.inv(innovation)
            gain = spread @ precision
            term = error @ precision @ error + xp.linalg.slogdet(innovation)[1]
            return (mean + gain @ error, spread - gain @ spread), term

        return xp.scan(update, (0 * observations[0], noise), observations)[1].sum()

    return xp.value_and_grad(likelihood)(theta)


def logistic_hessian(xp, w, x, y):
    return (xp.hessian(lambda w: logistic(xp, w, x, y))(w),)


def residual_jacobian(xp, p, t, y):
    """A decay and two peaks, the model of NIST's Gauss problems."""

    def residuals(p):
        peaks = p[2] * xp.exp(-(((t - p[3]) / p[4]) ** 2)) + p[5] * xp.exp(-(((t - p[6]) / p[7]) ** 2))
        return p[0] * xp.exp(-p[1] * t) + peaks - y

    return (xp.jacobian(residuals)(p),)


def network(xp, parameters, x, one_hot):
    score = xp.tanh(x @ parameters["first"]) @ parameters["second"]
    return (xp.logsumexp(score, -1) - (score * one_hot).sum(axis=-1)).mean()


def layers(w):
    return {"first": w[: 64 * 128].reshape(64, 128), "second": w[64 * 128 :].reshape(128, 10)}


def per_example_norms(xp, w, x, one_hot):
    def norm(example, label):
        gradients = xp.grad(lambda parameters: network(xp, parameters, example, label))(layers(w))
        return xp.sqrt(sum((each**2).sum() for each in gradients.values()))

    return (xp.vmap(norm)(x, one_hot),)


def adam(xp, w, x, one_hot):
    def update(state, batch):
        parameters, means, squares, count = state
        value, gradients = xp.value_and_grad(lambda parameters: network(xp, parameters, *batch))(parameters)
        count = count + 1
        means = {name: 0.9 * means[name] + 0.1 * g for name, g in gradients.items()}
        squares = {name: 0.999 * squares[name] + 0.001 * g * g for name, g in gradients.items()}
        rate = 1e-3 * (1 - 0.999**count) ** 0.5 / (1 - 0.9**count)
        moved = {name: p - rate * means[name] / (xp.sqrt(squares[name]) + 1e-8) for name, p in parameters.items()}
        return (moved, means, squares, count), value

    (parameters, *_), values = xp.scan(update, (layers(w), layers(0 * w), layers(0 * w), 0), (x, one_hot))
    return values, parameters["second"]


LOSSES = [kalman_scan, logistic_hessian, residual_jacobian, per_example_norms, adam]


def problems(size: Sizes) -> Iterator[Problem]:
    rng = np.random.default_rng(0)
    normal, classes = rng.standard_normal, np.eye(10, dtype=np.float32)

    def single(*shape):
        return normal(shape, np.float32)

    def problem(function, *arrays):
        return Problem(function, list(arrays), needs_gradient=False)

    yield problem(kalman_scan, 0.3 * normal((2, 4, 4)), normal((size(2000, 2000), 4)))
    n = size(200_000, 4_000_000)
    yield problem(logistic_hessian, normal(50) / 10, normal((n, 50)), (normal(n) > 0).astype(float))
    n = size(100_000, 2_000_000)
    yield problem(residual_jacobian, np.array([98, 0.01, 100, 67, 23, 72, 178, 18]), np.linspace(1, 250, n), normal(n))
    n = size(32_768, 524_288)
    yield problem(per_example_norms, single(74 * 128) / 10, single(n, 64), classes[rng.integers(0, 10, n)])
    batches = ADAM_STEPS, size(256, 8192)
    yield problem(adam, single(74 * 128) / 10, single(*batches, 64), classes[rng.integers(0, 10, batches)])
