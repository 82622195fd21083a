"""`scipy.stats`: the densities and distribution functions of the common distributions."""

import math
from typing import Any

import numpy as np

from gradwire import functions
from gradwire._trace.tracer import lift
from gradwire.scipy._distributions import Continuous, Discrete, Distribution
from gradwire.scipy._mirror import fallback
from gradwire.scipy._ufuncs import special, xlog1py, xlogy
from gradwire_proto.dtypes import FLOAT64

__getattr__ = fallback("stats")
_LOG_TWO_PI = math.log(2 * math.pi)


def _gammaln(x: Any) -> Any:
    return special("gammaln", x)


class _Symmetric(Continuous):
    def above(self, x: Any, *shapes: Any) -> Any:
        return self.below(-x, *shapes)

    def log_above(self, x: Any, *shapes: Any) -> Any:
        return self.log_below(-x, *shapes)


class _Normal(_Symmetric):
    def log_density(self, x: Any) -> Any:
        return -0.5 * (x * x + _LOG_TWO_PI)

    def below(self, x: Any) -> Any:
        return special("ndtr", x)

    def log_below(self, x: Any) -> Any:
        return special("log_ndtr", x)


class _StudentT(_Symmetric):
    def log_density(self, x: Any, df: Any) -> Any:
        return -special("betaln", df / 2, 0.5) - 0.5 * np.log(df) - (df + 1) / 2 * np.log1p(x * x / df)

    def below(self, x: Any, df: Any) -> Any:
        """The formula for the tails is singular at zero, so a series stands in around it."""
        small, central = abs(x) < 1e-3 * np.minimum(np.sqrt(df), 1), x * x < np.minimum(df, 1)
        near, square = np.where(small, x, 0), np.where(small, 1, x) ** 2
        terms = 1 - (df + 1) / (6 * df) * near**2 * (1 - 3 * (df + 3) / (20 * df) * near**2)
        series = 0.5 + np.exp(self.log_density(near * 0, df)) * near * terms
        middle = special("betainc", 0.5, df / 2, np.where(central, square / (df + square), 0.5))
        tail = np.where(central, 1 - middle, special("betainc", df / 2, 0.5, df / (df + square))) / 2
        return np.where(small, series, np.where(x < 0, tail, 1 - tail))


class _Laplace(_Symmetric):
    def log_density(self, x: Any) -> Any:
        return -abs(x) - math.log(2)

    def below(self, x: Any) -> Any:
        tail = np.exp(np.where(x < 0, x, -x)) / 2
        return np.where(x < 0, tail, 1 - tail)

    def log_below(self, x: Any) -> Any:
        return np.where(x < 0, x - math.log(2), np.log1p(-np.exp(np.where(x < 0, x, -x)) / 2))


class _Cauchy(_Symmetric):
    def log_density(self, x: Any) -> Any:
        return -np.log1p(x * x) - math.log(math.pi)

    def below(self, x: Any) -> Any:
        return np.arctan2(1, -x) / math.pi


class _Logistic(_Symmetric):
    def log_density(self, x: Any) -> Any:
        return self.log_below(x) + self.log_below(-x)

    def below(self, x: Any) -> Any:
        return special("expit", x)

    def log_below(self, x: Any) -> Any:
        return -np.logaddexp(0, -x)


class _Exponential(Continuous):
    lowest = 0

    def log_density(self, x: Any) -> Any:
        return -x

    def below(self, x: Any) -> Any:
        return -np.expm1(-x)

    def above(self, x: Any) -> Any:
        return np.exp(-x)

    def log_above(self, x: Any) -> Any:
        return -x


class _Gamma(Continuous):
    lowest = 0

    def log_density(self, x: Any, a: Any) -> Any:
        return xlogy(a - 1, x) - x - _gammaln(a)

    def below(self, x: Any, a: Any) -> Any:
        return special("gammainc", a, x)

    def above(self, x: Any, a: Any) -> Any:
        return special("gammaincc", a, x)


class _ChiSquared(Continuous):
    lowest = 0

    def log_density(self, x: Any, df: Any) -> Any:
        return xlogy(df / 2 - 1, x / 2) - x / 2 - _gammaln(df / 2) - math.log(2)

    def below(self, x: Any, df: Any) -> Any:
        return special("gammainc", df / 2, x / 2)

    def above(self, x: Any, df: Any) -> Any:
        return special("gammaincc", df / 2, x / 2)


class _Beta(Continuous):
    lowest, highest = 0, 1

    def log_density(self, x: Any, a: Any, b: Any) -> Any:
        return xlogy(a - 1, x) + xlog1py(b - 1, -x) - special("betaln", a, b)

    def below(self, x: Any, a: Any, b: Any) -> Any:
        return special("betainc", a, b, x)

    def above(self, x: Any, a: Any, b: Any) -> Any:
        return special("betainc", b, a, 1 - x)


class _Binomial(Discrete):
    def valid(self, n: Any, p: Any) -> Any:
        return (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1)

    def largest(self, n: Any, p: Any) -> Any:
        return n

    def log_density(self, k: Any, n: Any, p: Any) -> Any:
        return _gammaln(n + 1) - _gammaln(k + 1) - _gammaln(n - k + 1) + xlogy(k, p) + xlog1py(n - k, -p)

    def below(self, k: Any, n: Any, p: Any) -> Any:
        return special("betainc", np.maximum(np.floor(n) - np.floor(k), 1), np.floor(k) + 1, 1 - p)

    def above(self, k: Any, n: Any, p: Any) -> Any:
        return special("betainc", np.floor(k) + 1, np.maximum(np.floor(n) - np.floor(k), 1), p)


class _Bernoulli(Discrete):
    def valid(self, p: Any) -> Any:
        return (p >= 0) & (p <= 1)

    def largest(self, p: Any) -> Any:
        return 1

    def log_density(self, k: Any, p: Any) -> Any:
        return xlogy(k, p) + xlog1py(1 - k, -p)

    def below(self, k: Any, p: Any) -> Any:
        return 1 - p

    def above(self, k: Any, p: Any) -> Any:
        return p


class _NegativeBinomial(Discrete):
    def valid(self, n: Any, p: Any) -> Any:
        return (n > 0) & (p > 0) & (p <= 1)

    def log_density(self, k: Any, n: Any, p: Any) -> Any:
        return _gammaln(n + k) - _gammaln(k + 1) - _gammaln(n) + n * np.log(p) + xlog1py(k, -p)

    def below(self, k: Any, n: Any, p: Any) -> Any:
        return special("betainc", n, np.floor(k) + 1, p)

    def above(self, k: Any, n: Any, p: Any) -> Any:
        return special("betainc", np.floor(k) + 1, n, 1 - p)


class _Poisson(Discrete):
    def valid(self, mu: Any) -> Any:
        return mu >= 0

    def log_density(self, k: Any, mu: Any) -> Any:
        return xlogy(k, mu) - _gammaln(k + 1) - mu

    def below(self, k: Any, mu: Any) -> Any:
        return special("gammaincc", np.floor(k) + 1, mu)

    def above(self, k: Any, mu: Any) -> Any:
        return special("gammainc", np.floor(k) + 1, mu)


class _MultivariateNormal(Distribution):
    """The covariance must be positive definite."""

    methods = "logpdf", "pdf", "entropy"

    def _logpdf(self, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        factor, points = self._factor(mean, cov), np.atleast_1d(lift(x, FLOAT64))
        n = len(factor)
        points = points[:, None] if n == 1 and points.ndim == 1 else points
        offsets = points if mean is None else points - lift(mean, FLOAT64)
        whitened = functions.solve_triangular(factor, np.reshape(offsets, (-1, n)).T, lower=True)
        squares = np.reshape(np.sum(whitened**2, 0), offsets.shape[:-1])
        return np.squeeze(-0.5 * (squares + n * _LOG_TWO_PI) - np.sum(np.log(np.diag(factor))))

    def _pdf(self, *args: Any, **kwargs: Any) -> Any:
        return np.exp(self._logpdf(*args, **kwargs))

    def _entropy(self, mean: Any = None, cov: Any = 1) -> Any:
        factor = self._factor(mean, cov)
        return len(factor) * (1 + _LOG_TWO_PI) / 2 + np.sum(np.log(np.diag(factor)))

    @staticmethod
    def _factor(mean: Any, cov: Any) -> Any:
        """A covariance that is a number or a vector is a diagonal matrix."""
        if (matrix := lift(cov, FLOAT64)).ndim < 2:
            matrix = np.diag(np.broadcast_to(matrix, (np.size(matrix if mean is None else lift(mean)),)))
        return np.linalg.cholesky(matrix)


class _Dirichlet(Distribution):
    """The components lie along the first axis of x, which may leave out the last. It is not checked to sum to 1."""

    methods = "logpdf", "pdf"

    def _logpdf(self, x: Any, alpha: Any) -> Any:
        shares, alpha = lift(x, FLOAT64), lift(alpha, FLOAT64)
        if len(shares) == len(alpha) - 1:
            shares = np.concatenate([shares, 1 - np.sum(shares, 0, keepdims=True)])
        return np.squeeze(np.sum(xlogy(alpha - 1, shares.T), -1).T + _gammaln(np.sum(alpha)) - np.sum(_gammaln(alpha)))

    def _pdf(self, x: Any, alpha: Any) -> Any:
        return np.exp(self._logpdf(x, alpha))


norm, t, laplace, cauchy = _Normal("norm"), _StudentT("t"), _Laplace("laplace"), _Cauchy("cauchy")
logistic, expon, gamma = _Logistic("logistic"), _Exponential("expon"), _Gamma("gamma")
chi2, beta = _ChiSquared("chi2"), _Beta("beta")
bernoulli, binom = _Bernoulli("bernoulli"), _Binomial("binom")
nbinom, poisson = _NegativeBinomial("nbinom"), _Poisson("poisson")
multivariate_normal, dirichlet = _MultivariateNormal("multivariate_normal"), _Dirichlet("dirichlet")
