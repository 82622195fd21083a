"""Fit a Gaussian process to scikit-learn's diabetes data, with each step of the optimiser one round trip.

The loss is plain NumPy. The data go to the server once. After that twelve numbers go out, and a value and a
gradient come back. scikit-learn's own likelihood checks the result.
"""

import sys
import time

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from tqdm import tqdm

import gradwire
import gradwire_server
from gradwire.functions import solve_triangular


def negative_log_likelihood(theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    """`theta` holds the logarithms of the variance, of a length scale for each feature, and of the noise."""
    variance, scales, noise = np.exp(theta[0]), np.exp(theta[1:-1]), np.exp(theta[-1])
    z = x / scales
    half_squares = np.sum(z**2, axis=1) / 2
    covariance = variance * np.exp(z @ z.T - half_squares - half_squares[:, None]) + noise * np.eye(len(y), like=x)
    factor = np.linalg.cholesky(covariance)
    whitened = solve_triangular(factor, y, lower=True)
    return whitened @ whitened / 2 + np.sum(np.log(np.diag(factor))) + len(y) * np.log(2 * np.pi) / 2


def standardised_data() -> list[np.ndarray]:
    return [(a - a.mean(axis=0)) / a.std(axis=0) for a in load_diabetes(return_X_y=True)]


def fit(client: gradwire.Client, x: np.ndarray, y: np.ndarray, after_step=None) -> OptimizeResult:
    start, step = np.zeros(x.shape[1] + 2), client.value_and_grad(negative_log_likelihood)
    with client.hold(x) as held_x, client.hold(y) as held_y:
        return minimize(step, start, (held_x, held_y), "L-BFGS-B", True, bounds=[(-7, 7)], callback=after_step)


def by_scikit_learn(theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(x.shape[1])) + kernels.WhiteKernel()
    process = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    value, gradient = process.log_marginal_likelihood(theta, eval_gradient=True)
    return -value, -gradient


def main() -> int:
    x, y = standardised_data()
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        about, start = client.describe(), time.perf_counter()
        with tqdm(desc="fitting", unit=" steps") as progress:
            result = fit(client, x, y, lambda _: progress.update())
        seconds = time.perf_counter() - start

    right = by_scikit_learn(result.x, x, y)[0]
    features = np.array(load_diabetes().feature_names)[np.argsort(result.x[1:-1])]
    print(f"data            {len(x)} patients, {x.shape[1]} features")
    print(f"device          {about.device} ({about.device_name})")
    print(f"round trips     {result.nfev}, in {seconds:.2f} s")
    print(f"most relevant   {', '.join(features[:3])}")
    print(f"log likelihood  {-result.fun:.8f}")
    print(f"scikit-learn's  {-right:.8f}")
    return 0 if result.success and abs(result.fun - right) < 1e-8 * abs(right) else 1


if __name__ == "__main__":
    sys.exit(main())
