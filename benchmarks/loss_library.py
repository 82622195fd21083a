"""Losses that index, contract, transform and decompose. Much of their time is in libraries that the peers call too."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from losses import Problem, Sizes


def embedding(xp, table, users, items, ratings):
    """Matrix factorisation. A few rows of the table are looked up thousands of times."""
    return (((table[users] * table[items]).sum(axis=1) - ratings) ** 2).mean()


def einsum_chain(xp, cores, x):
    """A regression on tensors, whose weights are a tensor train."""
    first, second, third = cores[0, 0], cores[1], cores[2, 0]
    return (xp.einsum("ia,ajb,bk,nijk->n", first, second, third, x) ** 2).mean()


def phase_retrieval(xp, image, masks, measured):
    spectrum = xp.fft.fft2(masks * image)
    return ((spectrum.real**2 + spectrum.imag**2 - measured) ** 2).mean()


def spectrum_fit(xp, weights, basis, target):
    """Many symmetric matrices, each with its eigenvalues and the first elements of its vectors to match."""
    values, vectors = xp.linalg.eigh(basis * (weights + weights.T))
    return ((values - target) ** 2).sum() + (values * vectors[:, 0] ** 2).sum()


def sparse_logistic(xp, w, x, y):
    score = x @ w
    return (xp.logaddexp(0 * score, score) - y * score).mean()


LOSSES = [embedding, einsum_chain, phase_retrieval, spectrum_fit, sparse_logistic]


def problems(size: Sizes) -> Iterator[Problem]:
    rng = np.random.default_rng(0)

    def single(*shape):
        return rng.standard_normal(shape, np.float32)

    def skewed(count, below):
        return (below * rng.random(count) ** 3).astype(np.int32)

    n = size(500_000, 16_000_000)
    yield Problem(embedding, [single(10_000, 32) / 4, skewed(n, 10_000), skewed(n, 10_000), single(n)])
    n = size(4096, 262_144)
    yield Problem(einsum_chain, [single(3, 16, 16, 16) / 8, single(n, 16, 16, 16)])
    n = size(32, 2048)
    yield Problem(phase_retrieval, [single(256, 256) / 256, single(n, 256, 256), single(n, 256, 256) ** 2])
    n = size(500, 8000)
    basis = rng.standard_normal((n, 32, 32))
    yield Problem(spectrum_fit, [1 + rng.random((32, 32)), basis + basis.mT, rng.standard_normal((n, 32))])
    n = size(200_000, 4_000_000)
    x = sparse.csr_array((single(20 * n), skewed(20 * n, 50_000), np.arange(0, 20 * n + 1, 20)), (n, 50_000))
    x.sum_duplicates()
    yield Problem(sparse_logistic, [single(50_000) / 4, x, (single(n) > 0).astype(np.float32)])
