"""Bayesian linear regression by stochastic variational inference, with every step inside one `scan`.

Each step draws a minibatch and some weights from the approximate posterior, a Gaussian with a full covariance. The
server makes the draws, so the whole fit is one call. This model's exact posterior is known, and checks the result.
"""

import sys
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_diabetes

import gradwire
import gradwire_server
from gradwire import random

FEATURES = ["age", "sex", "bmi", "bp", "s1", "s2", "s5"]
NOISE = 0.7  # the standard deviation of the targets about the line; each weight's prior is standard normal
STEPS, BATCH, SAMPLES = 20_000, 64, 8
FIRST_RATE, LAST_RATE = 0.02, 1e-5


class Gaussian(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def deviations(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))


def standardised_data() -> tuple[np.ndarray, np.ndarray]:
    data = load_diabetes()
    x, y = data.data[:, [data.feature_names.index(name) for name in FEATURES]], data.target
    return (x - x.mean(axis=0)) / x.std(axis=0), (y - y.mean()) / y.std()


def unpacked(params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row is the mean. The rest is the covariance's Cholesky factor, with the logarithm of its diagonal."""
    return params[0], np.tril(params[1:], -1) + np.diag(np.exp(np.diag(params[1:])))


def negative_elbo(params: np.ndarray, key: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    """An unbiased estimate, up to a constant. The weights are a function of the parameters and of plain noise."""
    for_rows, for_weights = random.split(key)
    rows = random.randint(for_rows, (BATCH,), 0, len(y))
    mean, factor = unpacked(params)
    weights = mean + random.normal(for_weights, (SAMPLES, len(mean))) @ factor.T
    errors = (weights @ x[rows].T - y[rows]) / NOISE
    energy = len(y) * np.mean(errors**2) / 2 + np.sum(weights**2) / (2 * SAMPLES)
    entropy = np.trace(params[1:])
    return energy - entropy


def fit(seed: int, x: np.ndarray, y: np.ndarray) -> Gaussian:
    def adam_step(state: tuple, rate: float) -> tuple[tuple, None]:
        key, params, momentum, squares = state
        key, subkey = random.split(key)
        gradient = gradwire.grad(negative_elbo)(params, subkey, x, y)
        momentum, squares = 0.9 * momentum + 0.1 * gradient, 0.99 * squares + 0.01 * gradient**2
        return (key, params - rate * momentum / (np.sqrt(squares) + 1e-8), momentum, squares), None

    zeros = np.zeros((x.shape[1] + 1, x.shape[1]))
    rates = np.geomspace(FIRST_RATE, LAST_RATE, STEPS)
    (_, params, _, _), _ = gradwire.scan(adam_step, (random.key(seed), zeros, zeros, zeros), rates)
    mean, factor = unpacked(params)
    return Gaussian(mean, factor @ factor.T)


def exact_posterior(x: np.ndarray, y: np.ndarray) -> Gaussian:
    covariance = np.linalg.inv(x.T @ x / NOISE**2 + np.eye(x.shape[1]))
    return Gaussian(covariance @ x.T @ y / NOISE**2, covariance)


def main() -> int:
    x, y = standardised_data()
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        fitted, exact = client.function(fit)(0, x, y), exact_posterior(x, y)

    print(f"{'weight':<8}{'fitted':>16}{'exact':>18}")
    for index, name in enumerate(FEATURES):
        print(f"{name:<6}", *[f"{each.mean[index]:9.3f} ± {each.deviations[index]:.3f}" for each in (fitted, exact)])
    error = np.max(np.abs(fitted.mean - exact.mean) / exact.deviations)
    print(f"After {STEPS:,} steps, every mean is within {error:.2f} standard deviations of the exact one")
    return 0


if __name__ == "__main__":
    sys.exit(main())
