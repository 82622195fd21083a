"""`scipy.stats.multivariate_normal`."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradwire import functions
from gradwire._trace.arrays.tracer import lift, step
from gradwire.scipy._distributions import Distribution
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_proto.dtypes import FLOAT64

_LOG_TWO_PI = math.log(2 * math.pi)
# As in SciPy: an eigenvalue counts as zero up to this share of the largest, and a point counts as inside the subspace
# of the others up to so many times that.
_ZERO, _OFF_SUBSPACE = 1e6 * np.finfo(float).eps, 1e3


class _Terms(NamedTuple):
    """Of the density, for some offsets from the mean."""

    squares: Any  # of each offset's whitened length
    log_determinant: Any
    rank: Any


class MultivariateNormal(Distribution):
    methods = "logpdf", "pdf", "entropy"

    def _logpdf(self, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        matrix, points = _as_matrix(mean, cov), np.atleast_1d(lift(x, FLOAT64))
        n = len(matrix)
        points = points[:, None] if n == 1 and points.ndim == 1 else points
        offsets = points if mean is None else points - lift(mean, FLOAT64)
        terms = (_of_any_rank if allow_singular else _of_definite)(matrix, np.reshape(offsets, (-1, n)))
        squares = np.reshape(terms.squares, offsets.shape[:-1])
        return np.squeeze(-0.5 * (squares + terms.rank * _LOG_TWO_PI + terms.log_determinant))

    def _pdf(self, *args: Any, **kwargs: Any) -> Any:
        return np.exp(self._logpdf(*args, **kwargs))

    def _entropy(self, mean: Any = None, cov: Any = 1, allow_singular: bool = True) -> Any:
        matrix = _as_matrix(mean, cov)
        terms = (_of_any_rank if allow_singular else _of_definite)(matrix, matrix[:0])
        return (terms.rank * (1 + _LOG_TWO_PI) + terms.log_determinant) / 2


def _as_matrix(mean: Any, cov: Any) -> Any:
    """A covariance that is a number or a vector is a diagonal matrix."""
    if (matrix := lift(cov, FLOAT64)).ndim < 2:
        return np.diag(np.broadcast_to(matrix, (np.size(matrix if mean is None else lift(mean)),)))
    return matrix


def _of_definite(matrix: Any, offsets: Any) -> _Terms:
    factor = np.linalg.cholesky(matrix)
    whitened = functions.solve_triangular(factor, offsets.T, lower=True)
    return _Terms(np.sum(whitened**2, 0), 2 * np.sum(np.log(np.diag(factor))), len(matrix))


def _of_any_rank(matrix: Any, offsets: Any) -> _Terms:
    """Only a singular matrix goes by its eigenvectors, which have no second derivatives where values repeat.

    The way that is not taken gets a harmless matrix. An indefinite one goes to the Cholesky factor, which refuses it.
    """
    values = np.linalg.eigvalsh(step(StopGradient(), matrix))
    cutoff = _ZERO * np.max(abs(values))
    is_singular, harmless = abs(values[0]) <= cutoff, np.diag(np.arange(1.0, len(matrix) + 1, like=matrix))
    definite = _of_definite(np.where(is_singular, harmless, matrix), offsets)
    singular = _of_singular(np.where(is_singular, matrix, harmless), offsets, values > cutoff, cutoff)
    return _Terms(*[np.where(is_singular, a, b) for a, b in zip(singular, definite, strict=True)])


def _of_singular(matrix: Any, offsets: Any, kept: Any, cutoff: Any) -> _Terms:
    """The density within the subspace of the eigenvalues that are kept. Outside that it is zero."""
    values, vectors = np.linalg.eigh(matrix)
    values = np.where(kept, values, 1)
    precision = (vectors * np.where(kept, 1 / values, 0)) @ vectors.T
    outside = step(StopGradient(), np.where(kept, 0, offsets @ vectors))
    is_inside = np.linalg.norm(outside, axis=1) < _OFF_SUBSPACE * cutoff
    squares = np.where(is_inside, np.sum((offsets @ precision) * offsets, 1), math.inf)
    return _Terms(squares, np.sum(np.log(values)), np.sum(kept))
