"""Fit a decay and two peaks to a noisy spectrum with SciPy, which gets residuals and Jacobians from the server.

The spectrum is simulated, so the fit can be set beside the truth.
"""

import sys

import numpy as np
from scipy.optimize import OptimizeResult, least_squares

import gradwire
import gradwire_server

NAMES = ["level", "decay", "height 1", "centre 1", "width 1", "height 2", "centre 2", "width 2"]
TRUTH = np.array([98, 0.0105, 100, 67, 23, 72, 178, 18])
START = np.array([90, 0.009, 90, 60, 20, 60, 185, 15])
POINTS, NOISE = 20_000, 2.5


def model(p: np.ndarray, t: np.ndarray) -> np.ndarray:
    peaks = sum(height * np.exp(-(((t - centre) / width) ** 2)) for height, centre, width in p[2:].reshape(2, 3))
    return p[0] * np.exp(-p[1] * t) + peaks


def residuals(p: np.ndarray, t: np.ndarray, y: np.ndarray) -> np.ndarray:
    return model(p, t) - y


def spectrum() -> tuple[np.ndarray, np.ndarray]:
    t = np.linspace(1, 250, POINTS)
    return t, model(TRUTH, t) + NOISE * np.random.default_rng(0).standard_normal(POINTS)


def fit(client: gradwire.Client, t: np.ndarray, y: np.ndarray) -> OptimizeResult:
    with client.hold(t) as held_t, client.hold(y) as held_y:
        return least_squares(client.function(residuals), START, client.jacobian(residuals), args=(held_t, held_y))


def main() -> int:
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        result = fit(client, *spectrum())

    errors = np.sqrt(np.diag(np.linalg.inv(result.jac.T @ result.jac)) * np.var(result.fun))
    print(f"{result.njev} Jacobians of {POINTS:,} residuals, one round trip each")
    print(f"{'':<10}{'truth':>10}{'fit':>10}{'error':>10}")
    for name, *figures in zip(NAMES, TRUTH, result.x, errors, strict=True):
        print(f"{name:<10}" + "".join(f"{figure:10.4g}" for figure in figures))
    return 0 if result.success else 1


if __name__ == "__main__":
    sys.exit(main())
