"""Recover cameras and a cloud of points from where each point was seen: bundle adjustment, with a robust loss.

The scene is simulated, and one sighting in twenty is a false match. The loss is ordinary NumPy but for its import.
"""

import sys

from scipy.optimize import minimize

import gradwire
import gradwire.numpy as np
import gradwire_server

FOCAL_LENGTH, NOISE = 500.0, 0.5  # in pixels


def rotate(points: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """By Rodrigues' formula. A turn is its axis times its angle."""
    angle = np.linalg.norm(turns, axis=1, keepdims=True)
    axis = turns / angle
    along = np.einsum("ij,ij->i", points, axis)[:, np.newaxis] * axis
    return along + np.cos(angle) * (points - along) + np.sin(angle) * np.cross(axis, points)


def pixels(scene: np.ndarray, sightings: np.ndarray) -> np.ndarray:
    """A scene has a turn and a shift for each camera, and then the points. A sighting is a camera and a point."""
    camera, point = sightings.T
    cameras, points = np.split(scene, [6 * (int(camera.max()) + 1)])
    cameras, points = cameras.reshape(-1, 6)[camera], points.reshape(-1, 3)[point]
    seen = rotate(points, cameras[:, :3])
    seen += cameras[:, 3:]
    return FOCAL_LENGTH * seen[:, :2] / seen[:, 2:]


def loss(scene: np.ndarray, sightings: np.ndarray, observed: np.ndarray) -> float:
    squares = np.sum((pixels(scene, sightings) - observed) ** 2, axis=1)
    return np.mean(np.sqrt(1 + squares) - 1)


def problem(rng: np.random.Generator, cameras: int = 4, points: int = 30) -> tuple:
    poses = np.c_[rng.normal(0, 0.6, (cameras, 3)), rng.normal([0, 0, 8], 0.5, (cameras, 3))]
    truth = np.r_[poses.ravel(), rng.normal(size=3 * points)]
    sightings = np.argwhere(rng.random((cameras, points)) < 0.7)
    observed = rng.normal(pixels(truth, sightings), NOISE)
    observed[::20] += rng.normal(0, 50, observed[::20].shape)
    return rng.normal(truth, 0.05), sightings, observed


def main() -> int:
    start, sightings, observed = problem(np.random.default_rng(0), cameras=12, points=500)
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        data = client.hold(sightings), client.hold(observed)
        result = minimize(client.value_and_grad(loss), start, data, "L-BFGS-B", jac=True)

    before, after = (np.median(np.hypot(*(pixels(x, sightings) - observed).T)) for x in (start, result.x))
    print(f"{len(start):,} unknowns, {len(sightings):,} sightings, {result.nfev} round trips")
    print(f"The median error went from {before:.1f} pixels to {after:.2f}, with noise of {NOISE} in each coordinate")
    return 0 if after < 2 * NOISE else 1


if __name__ == "__main__":
    sys.exit(main())
