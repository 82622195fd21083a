"""Train a small network on scikit-learn's digits, with dropout and momentum, and with its state on the server.

Each step sends a batch and gets back its loss. The parameters, their velocities and the key for dropout never travel.
"""

import sys
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradwire
import gradwire_server
from gradwire.functions import logsumexp

HIDDEN, BATCH, EPOCHS = 128, 64, 30
RATE, MOMENTUM, DROPOUT = 0.2, 0.9, 0.2

Parameters = dict[str, np.ndarray]


class State(NamedTuple):
    parameters: Parameters
    velocities: Parameters
    key: np.ndarray


def scores(p: Parameters, x: np.ndarray, dropout_key: np.ndarray | None = None) -> np.ndarray:
    hidden = np.tanh(x @ p["w1"] + p["b1"])
    if dropout_key is not None:
        hidden = hidden * gradwire.random.bernoulli(dropout_key, 1 - DROPOUT, hidden.shape) / (1 - DROPOUT)
    return hidden @ p["w2"] + p["b2"]


def loss(p: Parameters, x: np.ndarray, labels: np.ndarray, dropout_key: np.ndarray) -> float:
    score = scores(p, x, dropout_key)
    return np.mean(logsumexp(score, axis=1) - np.sum(score * (labels[:, None] == np.arange(10)), axis=1))


def train_step(state: State, x: np.ndarray, labels: np.ndarray, rate: float) -> tuple[State, float]:
    dropout_key, next_key = gradwire.random.split(state.key)
    value, gradient = gradwire.value_and_grad(loss)(state.parameters, x, labels, dropout_key)
    velocities = {name: MOMENTUM * each + gradient[name] for name, each in state.velocities.items()}
    parameters = {name: each - rate * velocities[name] for name, each in state.parameters.items()}
    return State(parameters, velocities, next_key), value


def first_state(rng: np.random.Generator) -> State:
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    parameters = {name: rng.standard_normal(shape, np.float32) / 10 for name, shape in shapes.items()}
    velocities = {name: np.zeros_like(each) for name, each in parameters.items()}
    return State(parameters, velocities, gradwire.random.key(0))


def train(client: gradwire.Client) -> float:
    """Returns the accuracy on digits that it has not seen."""
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(images / 16), labels, train_size=21 * BATCH, random_state=0)
    rng = np.random.default_rng(0)

    step = client.function(train_step, retrace=False, hold=0)  # its first result, the state, stays on the server
    state = client.hold(first_state(rng))
    for epoch in range(EPOCHS):
        losses = []
        for rows in rng.permutation(len(x)).reshape(-1, BATCH):
            state, value = step(state, x[rows], y[rows], RATE * (1 - epoch / EPOCHS))
            losses.append(value)
        print(f"epoch {epoch + 1:2}   loss {np.mean(losses):.4f}")
    parameters = client.fetch(state.parameters)
    return np.mean(scores(parameters, test_x).argmax(axis=1) == test_y)


def main() -> int:
    print("Starting the embedded server...", flush=True)
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        print(f"accuracy on new digits: {train(client):.1%}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
