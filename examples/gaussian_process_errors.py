"""Standard errors and predictions for the Gaussian process of gaussian_process.py, over the same held data.

The standard errors come from the Hessian of the likelihood. The last patients are kept out of the fit, and predicted.
"""

import sys
from typing import NamedTuple

import numpy as np
from gaussian_process import fit, negative_log_likelihood, standardised_data
from sklearn.datasets import load_diabetes

import gradwire
import gradwire_server
from gradwire.functions import solve_triangular

HELD_OUT = 42
# A length scale this long switches its feature off. The likelihood is flat there, so it has no standard error.
FLAT = 5.0


class Prediction(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray


def predict(theta: np.ndarray, x: np.ndarray, y: np.ndarray, new_x: np.ndarray) -> Prediction:
    variance, scales, noise = np.exp(theta[0]), np.exp(theta[1:-1]), np.exp(theta[-1])

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return variance * np.exp(-np.sum(((a[:, None] - b) / scales) ** 2, axis=-1) / 2)

    factor = np.linalg.cholesky(covariance(x, x) + noise * np.eye(len(y), like=x))
    weights = solve_triangular(factor, covariance(x, new_x), lower=True)
    mean = solve_triangular(factor, y, lower=True) @ weights
    return Prediction(mean, np.sqrt(variance + noise - np.sum(weights**2, axis=0)))


def analyse(
    client: gradwire.Client, x: np.ndarray, y: np.ndarray, new_x: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Prediction]:
    """The fitted parameters, their standard errors, and the predictions."""
    theta = fit(client, x, y).x
    with client.hold(x) as held_x, client.hold(y) as held_y:
        hessian = client.hessian(negative_log_likelihood)(theta, held_x, held_y)
        prediction = client.function(predict)(theta, held_x, held_y, new_x)
    errors, free = np.full_like(theta, np.nan), theta < FLAT
    errors[free] = np.sqrt(np.diag(np.linalg.inv(hessian[np.ix_(free, free)])))
    return theta, errors, prediction


def main() -> int:
    x, y = standardised_data()
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        theta, errors, prediction = analyse(client, x[:-HELD_OUT], y[:-HELD_OUT], x[-HELD_OUT:])

    print(f"{'logarithm of':<18}{'estimate':>10}{'standard error':>16}")
    names = ["variance", *[f"scale of {name}" for name in load_diabetes().feature_names], "noise"]
    for name, estimate, error in zip(names, theta, errors, strict=True):
        print(f"{name:<18}{estimate:10.2f}{'not used' if np.isnan(error) else f'{error:.2f}':>16}")
    covered = np.sum(np.abs(y[-HELD_OUT:] - prediction.mean) < 1.96 * prediction.deviation)
    print(f"{covered} of {HELD_OUT} new patients fall inside their 95% intervals")
    return 0


if __name__ == "__main__":
    sys.exit(main())
