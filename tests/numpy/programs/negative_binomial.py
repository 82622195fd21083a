"""A negative binomial regression with an intercept for each group. A count of −1 is missing."""

from scipy.special import gammaln, xlogy

import gradwire.numpy as np
from gradwire.scipy import stats


def loss(theta, features, groups, counts):
    slopes, intercepts, (log_r,) = np.split(theta, [features.shape[1], -1])
    seen = counts >= 0
    y, r = counts[seen], np.exp(log_r)
    mean = np.exp(features[seen].dot(slopes) + intercepts[groups[seen]])
    choices = gammaln(y + r) - gammaln(r) - gammaln(y + 1)
    likelihood = choices + r * np.log(r / (r + mean)) + xlogy(y, mean / (r + mean))
    prior = stats.t.logpdf(intercepts, 4).sum() + stats.gamma.logpdf(r, 2, scale=5)
    return -(likelihood.sum() + prior)


def problem(rng):
    return rng.normal(0, 0.4, 10), rng.normal(size=(300, 4)), rng.integers(0, 5, 300), rng.poisson(3, 300) - 1
