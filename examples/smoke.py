"""Find the wind that blows a band of smoke into a ring, by differentiating through a fluid simulation.

The simulation is ordinary NumPy but for its import. It follows Stam's "Stable Fluids" on a grid that wraps around.
"""

import sys

from scipy.optimize import minimize

import gradwire
import gradwire.numpy as np
import gradwire_server


def advect(field: np.ndarray, wind: np.ndarray) -> np.ndarray:
    """Each cell takes the value from where the wind has come, which lies between four cells."""
    n = len(field)
    source = np.indices(field.shape) - wind
    corner = np.floor(source).astype(int)
    (row, column), (down, right) = corner, source - corner
    moved = np.zeros_like(field)
    for i, j in np.ndindex(2, 2):
        share = (down if i else 1 - down) * (right if j else 1 - right)
        moved += share * field[(row + i) % n, (column + j) % n]
    return moved


def project(wind: np.ndarray) -> np.ndarray:
    """Takes away the part of the wind that would compress the air."""
    frequencies = np.fft.fftfreq(wind.shape[-1])
    waves = np.array(np.meshgrid(frequencies, frequencies, indexing="ij"))
    squares = np.sum(waves**2, axis=0)
    squares[0, 0] = 1
    spectrum = np.fft.fft2(wind)
    spectrum -= waves * np.sum(waves * spectrum, axis=0) / squares
    return np.fft.ifft2(spectrum).real


def simulate(wind: np.ndarray, smoke: np.ndarray, steps: int) -> np.ndarray:
    for _ in range(steps):
        wind = project(wind)
        smoke, wind = advect(smoke, wind), np.stack([advect(part, wind) for part in wind])
    return smoke


def loss(wind: np.ndarray, smoke: np.ndarray, target: np.ndarray, steps: int) -> float:
    return np.sum((simulate(wind.reshape(2, *smoke.shape), smoke, steps) - target) ** 2)


def problem(rng: np.random.Generator, n: int = 12, steps: int = 3) -> tuple:
    y, x = np.indices((n, n)) / n - 0.5
    band, ring = np.exp(-((y / 0.1) ** 2)), np.exp(-(((np.hypot(x, y) - 0.25) / 0.064) ** 2))
    return rng.normal(0, 0.01, 2 * n * n), band, ring, steps


def main() -> int:
    wind, smoke, target, steps = problem(np.random.default_rng(0), n=40, steps=10)
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        step, data = client.value_and_grad(loss, retrace=False), (client.hold(smoke), client.hold(target), steps)
        result = minimize(step, wind, data, "L-BFGS-B", jac=True, options={"maxiter": 150})

    pictures = np.hstack([smoke, simulate(result.x.reshape(2, *smoke.shape), smoke, steps)])
    for row in pictures[::2]:
        print("".join(" .:+#"[level] for level in np.clip(5 * row, 0, 4).astype(int)))
    left = result.fun / loss(wind, smoke, target, steps)
    print(f"After {result.nfev} round trips, {left:.1%} of the squared error is left")
    return 0 if left < 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
