"""The likelihood of a Gaussian mixture. Each covariance is full, and is given by its Cholesky factor."""

import gradwire.numpy as np
from gradwire.scipy.special import log_softmax, logsumexp
from gradwire.scipy.stats import multivariate_normal


def covariance(packed, d):
    root = np.zeros((d, d))
    root[np.tril_indices(d, -1)] = packed[d:]
    np.fill_diagonal(root, np.exp(packed[:d]))
    return root.dot(root.T)


def loss(params, points):
    n, d = points.shape
    joint = np.empty((n, len(params["means"])))
    for k, (mean, packed) in enumerate(zip(params["means"], params["roots"], strict=True)):
        joint[:, k] = multivariate_normal.logpdf(points, mean, covariance(packed, d))
    joint += log_softmax(params["weights"])
    return -np.average(logsumexp(joint, axis=1))


def problem(rng):
    params = {"weights": rng.normal(size=4), "means": rng.normal(size=(4, 3)), "roots": rng.normal(0, 0.3, (4, 6))}
    return params, rng.normal(size=(200, 3))
