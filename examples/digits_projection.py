"""Learn the orthogonal projection of scikit-learn's digits that keeps the most variance.

The weights are any 64×8 matrix, and the Q of their QR factorisation is the projection. Each step gets the
gradient through that factorisation from the server. An SVD gives the optimum, to check the result by.
"""

import sys
import time

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import gradwire
import gradwire_server

COMPONENTS, STEPS, RATE = 8, 1000, 2.5


def train(client: gradwire.Client, covariance: np.ndarray) -> np.ndarray:
    """Maximise trace(Qᵀ C Q), the variance that Q keeps."""
    weights = np.linalg.qr(np.random.default_rng(0).standard_normal((len(covariance), COMPONENTS))).Q
    with trange(STEPS, desc="training", unit="step") as steps:
        for _ in steps:
            q, r = np.linalg.qr(weights)
            weights += RATE * client.qr_grad(q, r, 2 * covariance @ q, None)
            steps.set_postfix_str(f"variance kept {np.trace(q.T @ covariance @ q):.4%}", refresh=False)
    return np.linalg.qr(weights).Q


def main() -> int:
    images = load_digits().data
    images = images - images.mean(axis=0)
    images /= np.linalg.norm(images)  # so that the total variance is 1

    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        about = client.describe()
        start = time.perf_counter()
        projection = train(client, images.T @ images)
        seconds = time.perf_counter() - start

    kept = np.sum((images @ projection) ** 2)
    optimum = np.sum(np.linalg.svd(images, compute_uv=False)[:COMPONENTS] ** 2)
    print(f"data           {len(images)} digits, from {images.shape[1]} pixels to {COMPONENTS} components")
    print(f"device         {about.device} ({about.device_name})")
    print(f"calls          {STEPS} to qr_grad")
    print(f"time           {seconds:.2f} s")
    print(f"variance kept  {kept:.8%}")
    print(f"SVD optimum    {optimum:.8%}")
    return 0 if abs(optimum - kept) < 1e-9 else 1


if __name__ == "__main__":
    sys.exit(main())
