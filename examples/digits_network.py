"""Train a small network on scikit-learn's digits, with a whole epoch in each round trip.

The parameters are a dict. `gradwire.scan` goes over the batches, and takes a gradient and a step for each.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradwire
import gradwire_server
from gradwire.functions import logsumexp

HIDDEN, BATCH, EPOCHS, RATE = 64, 32, 30, 0.5

Parameters = dict[str, np.ndarray]


def scores(p: Parameters, x: np.ndarray) -> np.ndarray:
    return np.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def loss(p: Parameters, x: np.ndarray, labels: np.ndarray) -> float:
    score = scores(p, x)
    return np.mean(logsumexp(score, axis=1) - np.sum(score * (labels[:, None] == np.arange(10)), axis=1))


def epoch(p: Parameters, x: np.ndarray, labels: np.ndarray, rate: float) -> tuple[Parameters, float]:
    def update(p: Parameters, batch: tuple[np.ndarray, np.ndarray]) -> tuple[Parameters, float]:
        value, gradient = gradwire.value_and_grad(loss)(p, *batch)
        return {name: p[name] - rate * gradient[name] for name in p}, value

    p, values = gradwire.scan(update, p, (x, labels))
    return p, np.mean(values)


def train(client: gradwire.Client) -> float:
    """Returns the accuracy on digits that it has not seen."""
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(images / 16), labels, train_size=42 * BATCH, random_state=0)
    rng = np.random.default_rng(0)
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    p = {name: rng.standard_normal(shape, np.float32) / 10 for name, shape in shapes.items()}

    run_epoch = client.function(epoch, retrace=False)
    with client.hold(x.reshape(-1, BATCH, 64)) as batches, client.hold(y.reshape(-1, BATCH)) as batch_labels:
        for number in range(EPOCHS):
            p, mean_loss = run_epoch(p, batches, batch_labels, RATE * (1 - number / EPOCHS))
            print(f"epoch {number + 1:2}   loss {mean_loss:.4f}")
    return np.mean(client.function(scores)(p, test_x).argmax(axis=1) == test_y)


def main() -> int:
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        print(f"accuracy on new digits: {train(client):.1%}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
