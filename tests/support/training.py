"""A small network that is trained with Adam and dropout, as a job whose state stays on the server."""

import numpy as np
from numpy.testing import assert_allclose

import gradwire
from gradwire._trace.trees import flatten

ROWS = 32


def first_state(features=16, hidden=32):
    rng = np.random.default_rng(0)
    shapes = {"w1": (features, hidden), "b1": (hidden,), "w2": (hidden,)}
    weights = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    zeros = {name: np.zeros_like(each) for name, each in weights.items()}
    return {"weights": weights, "mean": zeros, "square": zeros, "key": gradwire.random.key(0)}


def _loss(weights, key, x):
    hidden = np.tanh(x @ weights["w1"] + weights["b1"])
    kept = gradwire.random.bernoulli(key, 0.8, hidden.shape)
    return np.mean(((hidden * kept) @ weights["w2"] - np.sin(x[:, 0])) ** 2)


def train_step(state, x):
    key, next_key = gradwire.random.split(state["key"])
    value, grads = gradwire.value_and_grad(_loss)(state["weights"], key, x)
    mean = {name: 0.9 * state["mean"][name] + 0.1 * g for name, g in grads.items()}
    square = {name: 0.99 * state["square"][name] + 0.01 * g * g for name, g in grads.items()}
    weights = {name: w - 1e-3 * mean[name] / (np.sqrt(square[name]) + 1e-3) for name, w in state["weights"].items()}
    return {"weights": weights, "mean": mean, "square": square, "key": next_key}, value


def batches(steps, features=16, rows=ROWS):
    """All are the same buffer, as a loader's often are."""
    rng, buffer = np.random.default_rng(1), np.empty((rows, features), np.float32)
    for _ in range(steps):
        yield rng.standard_normal(dtype=np.float32, out=buffer)


def train(client, steps, before_step=lambda number: None, *, hold=True, features=16, hidden=32):
    """The last state, and the loss at each step."""
    step, state = client.function(train_step, retrace=False, hold=0 if hold else False), first_state(features, hidden)
    state, values = client.hold(state) if hold else state, []
    for number, x in enumerate(batches(steps, features)):
        before_step(number)
        state, value = step(state, x)
        values.append(value)
    return state, values


def bytes_of(tree):
    return sum(leaf.nbytes for leaf in flatten(tree)[0])


def bits_of(tree):
    return [np.asarray(leaf).tobytes() for leaf in flatten(tree)[0]]


def assert_close(tree, expected):
    for got, right in zip(flatten(tree)[0], flatten(expected)[0], strict=True):
        assert_allclose(got, right, rtol=1e-3, atol=1e-6)


def drop_all(running):
    """Has a server of this process lose all that it holds for clients without a token."""
    cache = running.server.held.holdings.cache
    for key in cache.keys_of():
        cache.drop(key)
