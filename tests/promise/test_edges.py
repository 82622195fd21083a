"""Special functions at the ends of their domains, and interpolation beside values that are not finite."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

import gradwire
from gradwire.scipy import special, stats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF, NAN = math.inf, math.nan
EDGES = [-INF, -1e150, -2, -1, -0.5, 0, 1e-150, 0.5, 1, 2, 800, 1e150, INF, NAN]
# The ufuncs that are formulas over ops. The generated ones have tests of their own.
FORMULAS = "entr rel_entr kl_div xlogy xlog1py huber exprel logit log_expit expit loggamma betaincc stdtr"


@pytest.mark.parametrize("name", FORMULAS.split())
def test_values_agree_with_scipy(client, name):
    function = getattr(scipy.special, name)
    first = [0.5, 2, 0, -1, NAN] if name in ("betaincc", "stdtr") else EDGES
    points = np.array(list(itertools.product(first, *[EDGES] * (function.nin - 1)))).T
    found, right = client.function(lambda points: function(*points))(points), function(*points)
    is_wrong = ~np.isclose(found, right, rtol=1e-12, atol=0, equal_nan=True)
    assert not is_wrong.any(), np.column_stack([points.T, found, right])[is_wrong].tolist()


def _weighted(x):
    return lambda w: special.logsumexp(np.array(x, float), b=np.stack(w))


# A function, a point, and the value and the gradient there.
CASES = [
    (lambda x: scipy.special.entr(x[0]), [0], 0, [INF]),
    (lambda x: scipy.special.xlogy(*x), [0, 0], 0, [-INF, 0]),
    (lambda x: scipy.special.xlogy(*x), [0, INF], 0, [INF, 0]),
    (lambda x: scipy.special.xlog1py(*x), [0, -1], 0, [-INF, 0]),
    (lambda x: scipy.special.rel_entr(*x), [0, 2], 0, [-INF, 0]),
    (lambda x: scipy.special.kl_div(*x), [0, 2], 2, [-INF, 1]),
    (lambda x: scipy.special.kl_div(0, x[0]), [0], 0, [1]),
    (lambda x: scipy.special.entr(special.softmax(x)).sum(), [0, 0, -800], math.log(2), [0, 0, 0]),
    (_weighted([100, 0]), [0, 1], 0, [math.exp(100), 1]),
    (_weighted([900, 0, -INF]), [0, 2, 1], math.log(2), [INF, 0.5, 0]),
    (lambda x: special.logsumexp(x, b=np.array([0, 2, 0])), [900, 1, NAN], 1 + math.log(2), [0, 1, 0]),
    (lambda y: np.interp(1, [0, 1, 2], np.stack(y)), [1, 4, -INF], 4, [0, 1, 0]),
    (lambda x: np.interp(np.stack(x), [0, 1, 2], [1, 4, -INF]).sum(), [1, 0.5], 6.5, [3, 3]),
    (lambda x: np.interp(np.stack(x), [0, 1, 2], [INF, 4, 1]).sum(), [1, 2], 5, [-3, -3]),
    (lambda y: np.quantile(np.stack(y), 0.5), [INF, 1, 2], 2, [0, 0, 1]),
    (lambda q: np.quantile(np.array([1.0, 2, 6]), np.stack(q)).sum(), [0, 0.5, 1], 9, [2, 8, 8]),
    (lambda y: np.gradient(np.stack(y))[1], [1, NAN, 4], 1.5, [-0.5, 0, 0.5]),
]


def _forward(function, x):
    """By one element at a time, since a zero in a tangent would meet the infinite slope by another."""

    def by(index):
        return gradwire.jvp(lambda each: function([*x[:index], each, *x[index + 1 :]]), (x[index],), (1.0,))

    return np.stack([by(index)[1] for index in range(len(x))])


@pytest.mark.parametrize(("function", "x", "value", "gradient"), CASES)
def test_slopes_in_both_modes(local, function, x, value, gradient):
    def everything(x):
        return function(x), gradwire.grad(function)(x), _forward(function, x)

    ours, *modes = local.function(everything)(np.array(x, float))
    np.testing.assert_allclose(ours, value, rtol=1e-13)
    np.testing.assert_allclose(modes, [gradient] * 2, rtol=1e-13, atol=1e-15)


def test_slopes_in_kernels(target):
    def three(x):
        weighted = special.logsumexp(np.array([100.0, 0]), b=x[1] * np.array([1, 0]) + np.array([0, 1]))
        return np.stack([scipy.special.entr(x[0]), weighted, np.interp(x[2], [0, 1, 2], [1, 4, -INF])])

    def everything(x):
        return *gradwire.jvp(three, (x,), (np.ones_like(x),)), gradwire.grad(lambda x: three(x).sum())(x)

    found, slopes = target.client.function(everything)(np.array([0.0, 0, 1])), [INF, math.exp(100), 3]
    np.testing.assert_allclose(found, [[0, 0, 4], slopes, slopes], rtol=1e-13)


def test_interpolation_agrees_with_numpy_beside_values_that_are_not_finite(local):
    x = np.array([-INF, -1, 0, 0.25, 0.75, 1, 1.5, 3, 4, INF, NAN])
    values = np.array(list(itertools.product([1, 1e20, INF, -INF, NAN], repeat=3)))
    for knots in np.array([[0, 1, 3], [0, 1, 1], [1, 1, 3]], float):
        found = local.function(gradwire.vmap(lambda y, knots=knots: np.interp(x, knots, y)))(values)
        np.testing.assert_allclose(found, [np.interp(x, knots, y) for y in values], rtol=1e-15)
    knots, y = np.array([-INF, 0, 1, INF]), np.array([1.0, 2, 5, 7])
    np.testing.assert_allclose(local.function(np.interp)(x, knots, y), np.interp(x, knots, y))


@pytest.mark.parametrize("spacing", [0.5, np.array([0, 1, 2, 3.0]), np.array([0, 1, 3, 3.5])])
@pytest.mark.parametrize("order", [1, 2])
def test_differences_agree_with_numpy_beside_values_that_are_not_finite(local, spacing, order):
    values = np.array(list(itertools.product([1, 3, INF, -INF, NAN], repeat=4)))

    def slopes(values):
        return np.gradient(values, spacing, axis=1, edge_order=order)

    np.testing.assert_allclose(local.function(slopes)(values), slopes(values), atol=1e-14)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("length", [1, 2, 5, 20])
def test_a_kernel_that_is_not_finite_spoils_only_what_it_overlaps(local, mode, length):
    signal, kernel = np.arange(1.0, 21), np.r_[np.ones(length - 1), NAN]
    found = local.function(lambda a, v: [np.convolve(a, v, mode), np.correlate(a, v, mode)])(signal, kernel)
    np.testing.assert_array_equal(found, [np.convolve(signal, kernel, mode), np.correlate(signal, kernel, mode)])


def test_weighted_logsumexp_agrees_with_scipy(local):
    x = np.array(list(itertools.product([0, 900, -INF, INF, NAN], repeat=2)))[:, None]
    b = np.array(list(itertools.product([0, 1, 1e-300, 3], repeat=2)))
    found = local.function(lambda x, b: special.logsumexp(x, -1, b))(x, b)
    right = scipy.special.logsumexp(np.where(b == 0, 0, x), -1, b)  # SciPy's own can trip over what it leaves out
    np.testing.assert_allclose(found, right, rtol=1e-14, atol=1e-15)


def test_a_missing_derivative_is_not_to_be_hidden(client):
    with pytest.raises(gradwire.UnsupportedError, match="To fit it, supply the derivative") as caught:
        client.grad(scipy.special.gammainc)(1.0, 2.0)
    assert "stop_gradient" not in str(caught.value)


def _poisson(mean):
    return stats.poisson.pmf(np.arange(400), mean)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loss", "at", "right"),
    [
        (lambda m: scipy.special.entr(_poisson(m)).sum(), 2.0, 0.284851),
        (lambda m: scipy.special.rel_entr(_poisson(m), _poisson(9.0)).sum(), 2.0, math.log(2 / 9)),
        (lambda z: scipy.special.entr(special.expit(z)) + scipy.special.entr(1 - special.expit(z)), 37.0, 0),
        (lambda t: scipy.special.entr(special.softmax(t * np.eye(5)[0])).sum(), -744.5, 0),
        (lambda a: scipy.special.xlogy(a**2, a**2), 0.0, 0),
    ],
)
def test_a_probability_that_is_rounded_to_zero_has_a_finite_slope(local, loss, at, right):
    assert local.grad(loss)(at) == pytest.approx(right, abs=1e-6)


def test_a_probability_that_is_truly_zero_has_an_infinite_slope(local):
    assert local.grad(lambda w: scipy.special.entr(abs(w - 1) / 2 - 0.5))(0.0) == -INF
