"""An LSTM that predicts the next token."""

from scipy.special import expit

import gradwire.numpy as np
from gradwire.scipy.special import logsumexp


def loss(params, tokens):
    steps, batch = tokens.shape
    inputs = params["embedding"][tokens[:-1]]
    hidden = np.tile(params["start"], (batch, 1))
    cell = np.zeros_like(hidden)
    states = np.empty((steps - 1, *hidden.shape))
    for t, x in enumerate(inputs):
        gates = np.dot(np.hstack([x, hidden, np.ones((batch, 1))]), params["gates"])
        keep, admit, show, candidate = np.split(gates, 4, axis=1)
        cell *= expit(keep)
        cell += expit(admit) * np.tanh(candidate)
        states[t] = hidden = expit(show) * np.tanh(cell)
    logits = np.einsum("tbh,hv->tbv", states, params["output"])
    right = np.take_along_axis(logits, tokens[1:, :, None], axis=2)
    return np.mean(logsumexp(logits, axis=2) - right.squeeze(2))


def problem(rng):
    shapes = {"embedding": (11, 4), "start": 5, "gates": (10, 20), "output": (5, 11)}
    return {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}, rng.integers(0, 11, (7, 6))
