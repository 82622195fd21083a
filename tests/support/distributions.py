"""The distributions of `gradwire.scipy.stats` in mpmath, with enough digits for the textbook's formulas.

A row has a log density, and the two tails. A tail of the gamma or beta kind is an integral of its density, since
mpmath's own series do not converge at huge shapes.
"""

import functools

import mpmath as mp


def times_log(x, y):
    return x * mp.log(y) if x else mp.mpf(0)


def log_gamma_density(a, x):
    return times_log(a - 1, x) - x - mp.loggamma(a)


def log_beta_density(a, b, x):
    return times_log(a - 1, x) + times_log(b - 1, 1 - x) + mp.loggamma(a + b) - mp.loggamma(a) - mp.loggamma(b)


def log_t_density(x, df):
    if df == mp.inf:
        return mp.log(mp.npdf(x))
    peak = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(df * mp.pi) / 2
    return peak - (df + 1) / 2 * mp.log1p(x * x / df)


def _by_quadrature(fall, slope, curvature):
    """∫ exp(fall(u)) from 0 away from the peak, as the tails below and above. `fall` is concave, and 0 at 0."""
    width = -1 / (abs(slope) + mp.sqrt(curvature)) * (1 if slope > 0 else -1)
    precision = mp.mp.prec

    def height(u):
        with mp.workprec(precision):
            return mp.exp(fall(u * width))

    with mp.workdps(20):
        return abs(width) * mp.quad(height, [0, 1, 3, 8, 20, 50], method="gauss-legendre", maxdegree=3)


def gamma_tails(a, x):
    if a < 1000 or not x:
        return mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, regularized=True)
    tail = _by_quadrature(lambda u: a * u - x * mp.expm1(u), a - x, x) * x * mp.exp(log_gamma_density(a, x))
    return (tail, 1 - tail) if x < a else (1 - tail, tail)


def beta_tails(a, b, x):
    if max(a, b) < 1000 or x in (0, 1):
        return mp.betainc(a, b, 0, x, regularized=True), mp.betainc(b, a, 0, 1 - x, regularized=True)
    slope, height = a - (a + b) * x, x * (1 - x) * mp.exp(log_beta_density(a, b, x))
    if a < 30 and slope > -30:  # the integrand falls too slowly, and the series is short
        tail = height / a * mp.hyper([a + b, 1], [a + 1], x)
        return tail, 1 - tail
    if b < 30 and slope < 30:
        return beta_tails(b, a, 1 - x)[::-1]
    curvature = (a + b) * x * (1 - x)
    tail = _by_quadrature(lambda u: a * u - (a + b) * mp.log1p(x * mp.expm1(u)), slope, curvature) * height
    return (tail, 1 - tail) if slope > 0 else (1 - tail, tail)


def _symmetric(above):
    def tails(x, *shapes):
        tail = above(abs(x), *shapes)
        return (tail, 1 - tail) if x < 0 else (1 - tail, tail)

    return tails


def _t_above(x, df):
    return mp.ncdf(-x) if df == mp.inf else beta_tails(mp.mpf(0.5), df / 2, x * x / (df + x * x))[1] / 2


def _log_choices(k, others):
    return mp.loggamma(k + others + 1) - mp.loggamma(k + 1) - mp.loggamma(others + 1)


ROWS = {
    "norm": (lambda x: mp.log(mp.npdf(x)), _symmetric(lambda x: mp.ncdf(-x))),
    "t": (log_t_density, _symmetric(_t_above)),
    "laplace": (lambda x: -abs(x) - mp.ln2, _symmetric(lambda x: mp.exp(-x) / 2)),
    "cauchy": (lambda x: -mp.log(mp.pi * (1 + x * x)), _symmetric(lambda x: mp.atan2(1, x) / mp.pi)),
    "logistic": (lambda x: -2 * mp.log(2 * mp.cosh(x / 2)), _symmetric(lambda x: 1 / (1 + mp.exp(x)))),
    "expon": (lambda x: -x, lambda x: (-mp.expm1(-x), mp.exp(-x))),
    "gamma": (lambda x, a: log_gamma_density(a, x), lambda x, a: gamma_tails(a, x)),
    "chi2": (lambda x, df: log_gamma_density(df / 2, x / 2) - mp.ln2, lambda x, df: gamma_tails(df / 2, x / 2)),
    "beta": (lambda x, a, b: log_beta_density(a, b, x), lambda x, a, b: beta_tails(a, b, x)),
    "bernoulli": (lambda k, p: mp.log(p) if k else mp.log1p(-p), lambda k, p: (1 - p, p)),
    "binom": (
        lambda k, n, p: _log_choices(k, n - k) + times_log(k, p) + times_log(n - k, 1 - p),
        lambda k, n, p: beta_tails(k + 1, n - k, p)[::-1],
    ),
    "nbinom": (
        lambda k, n, p: _log_choices(k, n - 1) + n * mp.log(p) + times_log(k, 1 - p),
        lambda k, n, p: beta_tails(n, k + 1, p),
    ),
    "poisson": (lambda k, mu: log_gamma_density(k + 1, mu), lambda k, mu: gamma_tails(k + 1, mu)[::-1]),
}
# The slope of the distribution function by a discrete distribution's last parameter.
_CDF_SLOPES = {
    "bernoulli": lambda k, p: mp.mpf(-1),
    "binom": lambda k, n, p: -mp.exp(log_beta_density(k + 1, n - k, p)),
    "nbinom": lambda k, n, p: mp.exp(log_beta_density(n, k + 1, p)),
    "poisson": lambda k, mu: -mp.exp(log_gamma_density(k + 1, mu)),
}


def is_discrete(name):
    return name in _CDF_SLOPES


def methods_of(name):
    density = "pmf" if is_discrete(name) else "pdf"
    return f"log{density}", density, "cdf", "sf", "logcdf", "logsf"


@functools.cache
def exact(name, point):
    """For each method, its value and its slope: by x, or by the last parameter of a discrete distribution.

    The point is x and the shapes, and lies strictly inside the support.
    """
    (log_density, tails), index = ROWS[name], len(point) - 1 if is_discrete(name) else 0
    sizes = [abs(mp.log10(abs(each))) for each in point if each and mp.isfinite(each)]
    with mp.workdps(60 + 2 * int(max(sizes, default=0))):
        point = [mp.mpf(each) for each in point]
        step = (abs(point[index]) or 1) * mp.mpf(10) ** -35
        ahead, behind = (log_density(*point[:index], point[index] + h, *point[index + 1 :]) for h in (step, -step))
        log, log_slope, (below, above) = log_density(*point), (ahead - behind) / (2 * step), tails(*point)
        slope = _CDF_SLOPES[name](*point) if is_discrete(name) else mp.exp(log)
        log_below, log_above = (mp.log(a) if a < b else mp.log1p(-b) for a, b in ((below, above), (above, below)))
        values = log, mp.exp(log), below, above, log_below, log_above
        slopes = log_slope, log_slope * mp.exp(log), slope, -slope, slope / below, -slope / above
        return [[float(each) for each in row] for row in (values, slopes)]
