"""`scipy.stats`: the densities and distribution functions of the common distributions."""

import math
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import lift
from gradwire._trace.transforms.control import stop_gradient
from gradwire.scipy._distributions import Continuous, Discrete, Distribution, Incomplete
from gradwire.scipy._mirror import fallback
from gradwire.scipy._multivariate_normal import MultivariateNormal
from gradwire.scipy._ufuncs import in_double, special, xlog1py, xlogy
from gradwire_proto.dtypes import FLOAT64, HALF

__getattr__ = fallback("stats")
_LOG_PI, _LOG_TWO_PI = math.log(math.pi), math.log(2 * math.pi)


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
        return in_double("log_t_density", df, x)

    def below(self, x: Any, df: Any) -> Any:
        return special("stdtr", df, x)

    def log_below(self, x: Any, df: Any) -> Any:
        return in_double("log_stdtr", df, x)


class _Laplace(_Symmetric):
    def log_density(self, x: Any) -> Any:
        return -abs(x) - math.log(2)

    def below(self, x: Any) -> Any:
        tail = np.exp(np.where(x < 0, x, -x)) / 2
        return np.where(x < 0, tail, 1 - tail)

    def log_below(self, x: Any) -> Any:
        return np.where(x < 0, x - math.log(2), np.log1p(-np.exp(np.where(x < 0, x, -x)) / 2))


class _Cauchy(_Symmetric):
    """Far out, x² would overflow, and the density would underflow long before the tail does."""

    def log_density(self, x: Any) -> Any:
        is_far = abs(x) > 1e100
        far, near = np.where(is_far, x, 1), np.where(is_far, 0, x)
        return -2 * np.log(abs(far)) - np.log1p(near * near) - _LOG_PI

    def below(self, x: Any) -> Any:
        return np.arctan2(1, -x) / math.pi

    def log_below(self, x: Any) -> Any:
        is_far = x < -1e20
        return np.where(is_far, -np.log(np.where(is_far, -x, 1)) - _LOG_PI, super().log_below(np.where(is_far, 0, x)))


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


class _Gamma(Incomplete, Continuous):
    lowest, tails = 0, ("gammainc", "gammaincc")

    def operands(self, x: Any, a: Any) -> tuple[Any, ...]:
        return a, x

    def log_density(self, x: Any, a: Any) -> Any:
        return in_double("log_gamma_density", a, x)

    def density(self, x: Any, a: Any) -> Any:
        return in_double("gamma_density", a, x)


class _ChiSquared(Incomplete, Continuous):
    lowest, tails = 0, ("gammainc", "gammaincc")

    def operands(self, x: Any, df: Any) -> tuple[Any, ...]:
        return df / 2, x / 2

    def log_density(self, x: Any, df: Any) -> Any:
        return in_double("log_gamma_density", df / 2, x / 2) - math.log(2)

    def density(self, x: Any, df: Any) -> Any:
        return in_double("gamma_density", df / 2, x / 2) / 2


class _Beta(Incomplete, Continuous):
    lowest, highest, tails = 0, 1, ("betainc", "betaincc")

    def operands(self, x: Any, a: Any, b: Any) -> tuple[Any, ...]:
        return a, b, x

    def log_density(self, x: Any, a: Any, b: Any) -> Any:
        return in_double("log_beta_density", a, b, x)

    def density(self, x: Any, a: Any, b: Any) -> Any:
        return in_double("beta_density", a, b, x)


class _Binomial(Incomplete, Discrete):
    tails = "betaincc", "betainc"

    def valid(self, n: Any, p: Any) -> Any:
        return (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1)

    def largest(self, n: Any, p: Any) -> Any:
        return n

    def operands(self, k: Any, n: Any, p: Any) -> tuple[Any, ...]:
        return k + 1, np.maximum(np.floor(n) - k, 1), p

    def log_density(self, k: Any, n: Any, p: Any) -> Any:
        is_run, log_run = self._likelier_run(k, n, p)
        return np.where(is_run, log_run, in_double("log_beta_density", k + 1, n - k + 1, p) - np.log1p(n))

    def density(self, k: Any, n: Any, p: Any) -> Any:
        is_run, log_run = self._likelier_run(k, n, p)
        return np.where(is_run, np.exp(log_run), in_double("beta_density", k + 1, n - k + 1, p) / (n + 1))

    @staticmethod
    def _likelier_run(k: Any, n: Any, p: Any) -> tuple[Any, Any]:
        """Whether every trial went the likelier way, and the logarithm of that chance, which may be all but zero."""
        return np.where(p < 0.5, k == 0, k == n), n * np.log1p(np.where(p < 0.5, -p, p - 1))


class _Bernoulli(Discrete):
    def valid(self, p: Any) -> Any:
        return (p >= 0) & (p <= 1)

    def largest(self, p: Any) -> Any:
        return 1

    def log_density(self, k: Any, p: Any) -> Any:
        return xlogy(k, p) + xlog1py(1 - k, -p)

    def density(self, k: Any, p: Any) -> Any:
        return k * p + (1 - k) * (1 - p)

    def below(self, k: Any, p: Any) -> Any:
        return 1 - p

    def above(self, k: Any, p: Any) -> Any:
        return p


class _NegativeBinomial(Incomplete, Discrete):
    """The chance of no failure has a formula of its own, since it may be all but 1."""

    tails = "betainc", "betaincc"

    def valid(self, n: Any, p: Any) -> Any:
        return (n > 0) & (p > 0) & (p <= 1)

    def operands(self, k: Any, n: Any, p: Any) -> tuple[Any, ...]:
        return n, k + 1, p

    def log_density(self, k: Any, n: Any, p: Any) -> Any:
        log_factor = np.log(n / (n + k) / (n + k + 1))
        return np.where(k == 0, n * np.log(p), in_double("log_beta_density", n + 1, k + 1, p) + log_factor)

    def density(self, k: Any, n: Any, p: Any) -> Any:
        return np.where(k == 0, p**n, in_double("beta_density", n + 1, k + 1, p) * (n / (n + k) / (n + k + 1)))


class _Poisson(Incomplete, Discrete):
    tails = "gammaincc", "gammainc"

    def valid(self, mu: Any) -> Any:
        return mu >= 0

    def operands(self, k: Any, mu: Any) -> tuple[Any, ...]:
        return k + 1, mu

    def log_density(self, k: Any, mu: Any) -> Any:
        return in_double("log_gamma_density", k + 1, mu)

    def density(self, k: Any, mu: Any) -> Any:
        return in_double("gamma_density", k + 1, mu)


class _Dirichlet(Distribution):
    """The components lie along the first axis of x, which may leave out the last. What SciPy refuses gives NaN."""

    methods = "logpdf", "pdf"

    def _logpdf(self, x: Any, alpha: Any) -> Any:
        alpha, points, log_rest = self._as_gammas(x, alpha)
        return np.squeeze((np.sum(in_double("log_gamma_density", alpha, points), -1) + log_rest).T)

    def _pdf(self, x: Any, alpha: Any) -> Any:
        alpha, points, log_rest = self._as_gammas(x, alpha)
        at_edge = stop_gradient(points) == 0  # so that higher derivatives are those from inside too
        logs = np.where(at_edge, 0, in_double("log_gamma_density", alpha, np.where(at_edge, 1, points)))
        edges = np.where(at_edge, in_double("gamma_density", alpha, points), 1)
        return np.squeeze((np.exp(np.sum(logs, -1) + log_rest) * np.prod(edges, -1)).T)

    @staticmethod
    def _as_gammas(x: Any, alpha: Any) -> tuple[Any, Any, Any]:
        """It is a product of gamma densities. Gives their shapes and points, and the logarithm of the other factor."""
        shares, alpha = lift(x, FLOAT64), lift(alpha, FLOAT64)
        if len(shares) == len(alpha) - 1:
            shares = np.concatenate([shares, 1 - np.sum(shares, 0, keepdims=True)])
        total, excess = np.sum(alpha), np.sum(shares.T, -1) - 1
        log_rest = (len(alpha) - 1) * np.log(total) - in_double("log_gamma_density", total, total) + total * excess
        slack = 1e-2 if lift(x).dtype in HALF else 1e-5  # for the rounding of shares that came from single precision
        valid = (abs(excess) <= slack) & np.all(shares.T >= 0, -1) & np.all(alpha > 0)
        return alpha, total * shares.T, np.where(valid, log_rest, math.nan)


norm, t, laplace, cauchy = _Normal("norm"), _StudentT("t"), _Laplace("laplace"), _Cauchy("cauchy")
logistic, expon, gamma = _Logistic("logistic"), _Exponential("expon"), _Gamma("gamma")
chi2, beta = _ChiSquared("chi2"), _Beta("beta")
bernoulli, binom = _Bernoulli("bernoulli"), _Binomial("binom")
nbinom, poisson = _NegativeBinomial("nbinom"), _Poisson("poisson")
multivariate_normal, dirichlet = MultivariateNormal("multivariate_normal"), _Dirichlet("dirichlet")
