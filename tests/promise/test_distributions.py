"""Each method of each distribution at huge parameters, far out in its tails, and at the ends of its support."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import scipy.stats

import gradwire
from gradwire.scipy import stats
from tests.support import distributions
from tests.support.distributions import is_discrete, methods_of

pytestmark = pytest.mark.filterwarnings("error::gradwire.NonFiniteGradientWarning")
INF, NAN = math.inf, math.nan
BOTH_SIDES = [(sign * x,) for x in (1e-3, 0.7, 9, 45, 800, 1e9) for sign in (1, -1)]


def around(mean, deviation, *shapes):
    return [(float(round(mean + z * deviation)), *shapes) for z in (-60, -22, -6, -1, 2, 22, 60)]


# Each point is x and the shapes.
POINTS = {
    "norm": BOTH_SIDES,
    "laplace": BOTH_SIDES,
    "logistic": BOTH_SIDES,
    "cauchy": [*BOTH_SIDES, (1e200,), (-1e200,)],
    "t": [
        *itertools.product([-1e9, -45, -29, -1e-10, 0, 0.7, 9, 31], [0.1, 1, 4.5, 1e4, 1e18, INF]),
        *itertools.product([-1e200, 1e120], [0.1, 2.5]),
    ],
    "expon": [(1e-200,), (1e-12,), (0.7,), (45,), (800,), (1e200,)],
    "gamma": [
        *itertools.product([1e-120, 1e-9, 2, 45, 300, 800, 1e18], [1e-12, 0.5, 1, 3, 150]),
        *[point for a in (1e4, 1e7, 2.0**46) for point in around(a, a**0.5, a)],
    ],
    "chi2": [(1e-150, 7), (3, 7), (4000, 7), *around(2e12, 2e6, 2e12)],
    "beta": [
        *[(x, *ab) for x in (1e-120, 1e-20, 0.3, 1 - 2.0**-45) for ab in ((0.01, 2), (1, 1), (2, 30), (700, 900))],
        *[(0.25 + z * 2.0**-22, 2.0**40, 3 * 2.0**40) for z in (-60, -6, 1, 30)],
        *[(x, 3, 1e15) for x in (1e-16, 4e-14, 1e-12, 0.5)],
    ],
    "bernoulli": [(0, 1e-200), (0, 1e-20), (0, 0.3), (0, 1 - 2.0**-50)],
    "binom": [
        *[(k, 3, p) for k in (0, 1, 2) for p in (1e-200, 1e-20, 0.3, 1 - 2.0**-50)],
        *[(k, 2.0**60, 2.0**-59) for k in (0, 4, 300)],
        *[(k, 5000, 0.5) for k in (0, 3, 2000, 2490, 4999)],
        *around(2.0**44, 3e6, 2.0**46, 0.25),
    ],
    "nbinom": [
        *[(k, 2.0**46, 1 - 2.0**-45) for k in (0, 4, 300)],
        *[(k, n, p) for k in (0, 3, 5000) for n in (0.01, 2.5) for p in (1e-200, 0.3, 1 - 2.0**-50)],
        *around(2.0**40, 1.5e6, 2.0**40, 0.5),
    ],
    "poisson": [
        *itertools.product([0, 1, 4, 150, 2000], [1e-200, 1e-20, 3, 800, 1e18]),
        *[point for mu in (1e7, 1e15) for point in around(mu, mu**0.5, mu)],
    ],
}


def in_both_modes(client, function, x, *data):
    """The values of an elementwise function with several results, and their slopes by each mode."""

    def everything(x, *data):
        results = range(len(function(x, *data)))
        values, forward = gradwire.jvp(lambda x: function(x, *data), (x,), (np.ones_like(x),))
        return values, forward, [gradwire.grad(lambda x, i=i: function(x, *data)[i].sum())(x) for i in results]

    return np.array(client.function(everything)(x, *data))


def check(client, name):
    points, index = np.array(POINTS[name], float).T, -1 if is_discrete(name) else 0

    def every_method(variable, points):
        arguments = list(points)
        arguments[index] = variable
        return [getattr(getattr(stats, name), method)(*arguments) for method in methods_of(name)]

    found = in_both_modes(client, every_method, points[index], points)
    right = np.moveaxis([distributions.exact(name, point) for point in POINTS[name]], 0, -1)[[0, 1, 1]]
    # No more is asked than the change that rounding the variable a few times would make.
    moved = [distributions.exact(name, tuple(point)) for point in _moved(points, index).T.tolist()]
    with np.errstate(invalid="ignore"):
        spread = np.nan_to_num(abs(np.moveaxis(moved, 0, -1)[[0, 1, 1]] - right), posinf=0)
        relative = 1e-12 + np.minimum(8 * spread[0, 0], 1e-8)  # a slope may be a quotient of the density and a tail
        is_wrong = ~((found == right) | (abs(found - right) <= relative * abs(right) + 8 * spread + 1e-190))
    is_wrong[0, 0] &= ~(abs(found - right)[0, 0] < 1e-14)  # a log density passes through zero
    wrong = [
        f"{('value', 'forward', 'reverse')[i]} of {methods_of(name)[j]}{POINTS[name][k]}: "
        f"{found[i, j, k]} for {right[i, j, k]}"
        for i, j, k in np.argwhere(is_wrong)
    ]
    assert not wrong, "\n".join(wrong)


def _moved(points, index):
    moved = points.copy()
    moved[index] = np.nextafter(points[index], 0)
    return moved


@pytest.mark.slow
@pytest.mark.parametrize("name", POINTS)
def test_each_method_agrees_with_mpmath(client, name):
    check(client, name)


# Each x goes with each tuple of shapes.
EDGES = {
    "norm": ([-INF, INF, NAN, 0], [()]),
    "cauchy": ([-INF, INF, NAN, 0], [()]),
    "laplace": ([-INF, INF, NAN, 0], [()]),
    "logistic": ([-INF, INF, NAN, 0], [()]),
    "expon": ([-INF, -1, 0, INF, NAN], [()]),
    "t": ([-INF, INF, NAN, 0, 1], [(3,), (INF,), (0,), (-1,), (NAN,)]),
    "gamma": ([-1, 0, 1, NAN], [(0.5,), (1,), (2,), (50,), (0,), (NAN,)]),
    "chi2": ([-1, 0, 1, NAN], [(1,), (2,), (4,), (0,)]),
    "beta": ([-1, 0, 1, 2, NAN], [(0.5, 0.5), (1, 1), (1, 3), (3, 1), (2, 2), (2000, 3000), (0, 1)]),
    "bernoulli": ([-1, 0, 0.5, 1, 2, INF, NAN], [(0,), (1,), (1.5,), (NAN,)]),
    "binom": ([-1, 0, 1, 1.5, 3, 1000, INF, NAN], [*itertools.product([0, 1, 3, 2000, 2.5], [0, 1]), (3, -1)]),
    "nbinom": ([-1, 0, 1, 1.5, 1000, NAN], [(2.5, 1), (1, 1), (2.5, 0), (0, 0.5)]),
    "poisson": ([-1, 0, 1, 1.5, 1000, NAN], [(0,), (-1,), (NAN,)]),
}


@pytest.mark.parametrize("name", EDGES)
def test_each_method_agrees_with_scipy_at_the_edges(local, name):
    points = np.array([(x, *shapes) for x, shapes in itertools.product(*EDGES[name])], float).T

    def every_method(module, points):
        return [getattr(getattr(module, name), method)(*points) for method in methods_of(name)]

    with np.errstate(all="ignore"):
        right = np.array(every_method(scipy.stats, points))
    right[4, np.isnan(right[2])] = NAN  # past the support, SciPy's logcdf overlooks a parameter that is not valid
    found = local.function(lambda points: every_method(stats, points))(points)
    for method, values, expected in zip(methods_of(name), found, right, strict=True):
        is_wrong = ~np.isclose(values, expected, rtol=1e-12, atol=0, equal_nan=True)
        assert not is_wrong.any(), f"{method} at {points.T[is_wrong].tolist()}: {values[is_wrong]} {expected[is_wrong]}"


def _mass_of_binom(k, n):
    return lambda p: math.comb(n, k) * p**k * (1 - p) ** (n - k)


# A function, the same in mpmath, and the points at which its value and first two derivatives are compared.
AT_THE_ENDS = [
    (
        lambda p: np.array([1, 2]) @ stats.binom.pmf([2, 3], 3, p),
        lambda p: _mass_of_binom(2, 3)(p) + 2 * _mass_of_binom(3, 3)(p),
        [0, 1e-12, 1],
    ),
    (lambda p: stats.binom.pmf([1, 1000], 2000, p).sum(), _mass_of_binom(1, 2000), [0, 1]),
    (lambda p: stats.binom.cdf(1, 3, p), lambda p: _mass_of_binom(0, 3)(p) + _mass_of_binom(1, 3)(p), [0, 1]),
    (lambda p: stats.binom.logcdf(0, 3, p), lambda p: 3 * mp.log(1 - p), [0]),
    (lambda p: stats.binom.logpmf(3, 3, p), lambda p: 3 * mp.log(p), [1]),
    (lambda p: stats.bernoulli.pmf([0, 1], p) @ np.array([1, 3]), lambda p: 1 + 2 * p, [0, 1]),
    (lambda p: stats.nbinom.pmf([0, 1, 2], 3, p).sum(), lambda p: p**3 * (1 + 3 * (1 - p) + 6 * (1 - p) ** 2), [1]),
    (lambda m: stats.poisson.pmf([1, 2, 9], m).sum(), lambda m: mp.exp(-m) * (m + m * m / 2), [0, 1e-200]),
    (lambda m: stats.poisson.logpmf(0, m) + stats.poisson.sf(1, m), lambda m: 1 - m - mp.exp(-m) * (1 + m), [0]),
    (lambda x: stats.gamma.pdf(x, 2) + stats.chi2.pdf(2 * x, 2), lambda x: (x + 0.5) * mp.exp(-x), [0]),
    (lambda x: stats.beta.pdf(x, 2, 3), lambda x: 12 * x * (1 - x) ** 2, [0, 1]),
    (lambda x: stats.expon.cdf(x) + stats.gamma.logsf(x, 2), lambda x: 1 - mp.exp(-x) + mp.log1p(x) - x, [0]),
    (lambda x: stats.dirichlet.pdf([x], [2, 3]), lambda x: 12 * x * (1 - x) ** 2, [0, 0.25, 1]),
    (lambda m: stats.t.logpdf(1, INF, m), lambda m: mp.log(mp.npdf(1 - m)), [0, 1]),
    (lambda x: stats.t.logcdf(x, 2), lambda x: mp.log(0.5 + x / (2 * mp.sqrt(2 + x * x))), [0, -1e9]),
    (
        lambda s: stats.gamma.logsf(800, 3, scale=s),
        lambda s: mp.log(1 + 800 / s + (800 / s) ** 2 / 2) - 800 / s,
        [1, 1e-9],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("function", "exact", "points"), AT_THE_ENDS)
def test_higher_derivatives_hold_at_the_ends(local, function, exact, points):
    def derivatives(x):
        first = gradwire.grad(function)
        return function(x), first(x), gradwire.grad(first)(x), gradwire.jvp(first, (x,), (np.ones_like(x),))[1]

    found = local.function(gradwire.vmap(derivatives))(np.array(points, float))
    with mp.workdps(60):
        right = [[float(mp.diff(exact, x, order)) for x in points] for order in (0, 1, 2, 2)]
    np.testing.assert_allclose(found, right, rtol=1e-11, atol=1e-13 if max(map(abs, points)) <= 1 else 0)


def _negative_binomial(mean):
    return stats.nbinom.pmf(4, 2.0**46, 2.0**46 / (2.0**46 + mean))


def test_the_hard_cases_in_kernels(target):
    cases = [
        (_negative_binomial, 2, 0.09022352, 0.09022352),
        (lambda s: stats.gamma.logsf(800, 3, scale=s), 1, -787.32142, 798.0025),
        (lambda p: np.array([1, 2]) @ stats.binom.pmf([2, 3], 3, p), 1, 2, 3),
        (lambda m: stats.t.logpdf(1, INF, m), 0, -1.4189385, 1),
    ]

    def every_case(x):
        return np.stack([function(each) for (function, *_), each in zip(cases, x, strict=True)])

    _, x, values, slopes = zip(*cases, strict=True)
    found = in_both_modes(target.client, lambda x: [every_case(x)], np.array(x, float))
    np.testing.assert_allclose(found[:, 0], [values, slopes, slopes], rtol=1e-7)


@pytest.mark.slow
def test_slopes_by_the_shapes(local):
    cases = [
        ("t", (1.5, 4.5), 1),
        ("t", (1.5, 1e12), 1),
        ("t", (1e150, 3), 1),
        ("gamma", (3, 1e-12), 1),
        ("gamma", (1.01e12, 1e12), 1),
        ("beta", (1e-14, 3, 1e15), 1),
        ("beta", (1e-14, 3, 1e15), 2),
        ("nbinom", (4, 1e12, 1 - 2.0**-39), 1),
        ("nbinom", (4, 1e-6, 0.5), 1),
    ]
    for name, point, index in cases:
        found = local.grad(getattr(getattr(stats, name), methods_of(name)[0]), index)(*map(float, point))
        with mp.workdps(100):
            right = mp.diff(distributions.ROWS[name][0], point, [int(i == index) for i in range(len(point))])
        assert found == pytest.approx(float(right), rel=1e-11, abs=0), (name, point)


def test_dirichlet_at_a_huge_concentration_and_off_the_simplex(local):
    x, alpha = np.array([0.25, 0.25, 0.5]), np.array([1, 1, 2]) * 2.0**46
    with mp.workdps(50):
        terms = [(a - 1) * mp.log(each) - mp.loggamma(a) for a, each in zip(alpha.tolist(), x.tolist(), strict=True)]
        right = float(mp.fsum(terms) + mp.loggamma(alpha.sum()))
    logpdf = local.function(stats.dirichlet.logpdf)
    assert logpdf(x, alpha) == pytest.approx(right, rel=1e-13)
    assert np.isnan([logpdf(x * 1.1, alpha), logpdf(x, alpha - alpha[0])]).all()
