"""The evidence bound of a variational autoencoder, on a minibatch of binary images."""

import itertools

import gradwire.numpy as np
from gradwire.scipy import special, stats


def network(layers, x):
    for weights, bias in layers[:-1]:
        x = x @ weights + bias
        x[x < 0] = 0
    return x @ layers[-1][0] + layers[-1][1]


def loss(params, images, rows, seed):
    batch = images[rows]
    mean, log_scale = np.hsplit(network(params["encoder"], batch), 2)
    z = mean + np.exp(log_scale) * np.random.default_rng(seed).standard_normal(mean.shape)
    pixels = stats.bernoulli.logpmf(batch, special.expit(network(params["decoder"], z)))
    divergence = stats.norm.logpdf(z, mean, np.exp(log_scale)) - stats.norm.logpdf(z)
    return (divergence.sum(axis=1) - pixels.sum(axis=1)).mean()


def problem(rng):
    def layers(*sizes):
        return [(rng.normal(0, 0.3, pair), rng.normal(0, 0.1, pair[1])) for pair in itertools.pairwise(sizes)]

    params = {"encoder": layers(20, 9, 6), "decoder": layers(3, 9, 20)}
    return params, rng.integers(0, 2, (100, 20)).astype(float), rng.choice(100, 16), 7
