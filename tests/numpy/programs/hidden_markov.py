"""The forward algorithm of a hidden Markov model, over padded sequences of symbols."""

import gradwire.numpy as np
from gradwire.scipy.special import log_softmax, logsumexp


def loss(params, sequences, lengths):
    start, moves, emissions = (log_softmax(each, axis=-1) for each in params)
    total = 0.0
    for symbols, length in zip(sequences, lengths, strict=True):
        alpha = np.zeros((length, len(start)))
        alpha[0] = start + emissions[:, symbols[0]]
        for t in range(1, length):
            alpha[t] = logsumexp(alpha[t - 1][:, np.newaxis] + moves, axis=0)
            alpha[t] += emissions[:, symbols[t]]
        total -= logsumexp(alpha[-1])
    return total / lengths.sum()


def problem(rng):
    params = rng.normal(size=3), rng.normal(size=(3, 3)), rng.normal(size=(3, 5))
    return params, rng.integers(0, 5, (3, 8)), np.array([8, 3, 6])
