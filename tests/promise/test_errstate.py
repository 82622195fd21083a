"""Where NaN or inf is an error locally, as under an errstate that raises, it is one in a loss, and nowhere else."""

import warnings

import numpy as np
import pytest

import gradwire
from gradwire import cond, vmap
from gradwire.scipy import linalg, special, stats

KINDS = "divide", "over", "under", "invalid"
POINTS = 0.0, 0.5, -800.0, 800.0, 1e200, np.inf, np.nan
FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": lambda x: np.sqrt(x),
    "quotient": lambda x: x / x[::-1],
    "product": lambda x: x * x,
    "in place": lambda x: np.multiply(x, x, out=x.copy()),
    "power": lambda x: x**-2.5,
    "difference": lambda x: x - x,
    "remainder": lambda x: 3 % x,
    "integers": lambda x: 1 // (x > 0).astype(int),
    "masked": lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0),
    "cast": lambda x: x.astype(np.float32),
    "sum": lambda x: np.sum(x * np.array([1, -1])),
    "prod": lambda x: x.prod(),
    "matmul": lambda x: x @ x,
    "tanh": lambda x: np.tanh(x) + np.maximum(x, 0),
    "special": lambda x: special.expit(x) + special.gammaln(abs(x)),
}


def outcome(function, x, kind):
    with np.errstate(all="ignore", **{kind: "raise"}):
        try:
            function(x)
        except FloatingPointError:
            return kind
    return None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_raises_where_numpy_does(local, name):
    for point in POINTS:
        x, function = np.array([point, point]), FUNCTIONS[name]
        for kind in KINDS:
            assert outcome(local.function(function), x, kind) == outcome(function, x, kind), (point, kind)


def test_the_handler_gets_the_error(target):
    def loss(t):
        try:
            with np.errstate(over="raise"):
                np.exp(t)
        except FloatingPointError:
            return 1e6 * t
        return -t * t

    step = target.client.grad(loss)
    assert (step(800.0), step(2.0), step.future(800.0).result()) == (1e6, -4, 1e6)


def test_the_caller_gets_it_with_the_line(client):
    step = client.grad(lambda t: np.log(t), retrace=False)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match=r"(?s)divide by zero.*np\.log\(t\)"):
        step(0.0)
    assert isinstance(step.future(0.0).exception(), gradwire.ErrstateError)


def test_a_branch_that_is_not_taken_raises_nothing(client):
    with np.errstate(all="raise"):
        assert client.function(vmap(lambda x: cond(x > 0, np.log, np.abs, x)))(np.array([1.0, -2])).tolist() == [0, 2]


def test_the_steps_inside_a_formula_raise_nothing(local):
    def function(x):
        return stats.poisson.logpmf(0, x) + np.sinc(x) + special.xlogy(x, x) + np.linalg.norm(x, 3)

    with np.errstate(all="raise"):
        assert local.function(function)(np.zeros(2)).tolist() == [1, 1]


def test_nothing_is_raised_if_invalid_is_nan(local):
    with np.errstate(all="raise"):
        assert np.isnan(local.function(np.log, invalid="nan")(np.array([-1.0])))


def with_warnings_as_errors(t):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return np.sum(np.log(t * np.ones(2)))


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda t: 1 / t, 0.0, ZeroDivisionError),
        (lambda t: t**-2, 0.0, ZeroDivisionError),
        (lambda t: t**3, 1e200, OverflowError),
        (lambda t: linalg.cho_factor(t * np.ones((1, 1)))[0].sum(), np.inf, ValueError),
        (lambda t: np.linalg.svd(t * np.eye(2))[1].sum(), np.nan, np.linalg.LinAlgError),
        (lambda t: np.linalg.pinv(t * np.eye(2)).sum(), np.nan, np.linalg.LinAlgError),
        (lambda t: np.linalg.eigvals(t * np.eye(1)).real.sum(), np.nan, np.linalg.LinAlgError),
        (with_warnings_as_errors, -1.0, RuntimeWarning),
    ],
)
def test_a_handler_gets_what_is_raised_locally_in_place_of_nan_or_inf(client, function, bad, error):
    def loss(t, caught):
        try:
            return function(t)
        except caught:
            return 7.0

    step = client.value_and_grad(loss)
    assert step(bad, error)[0] == loss(bad, error) == 7
    assert step(2.0, error)[0] == pytest.approx(function(2.0))
    assert not np.isfinite(step(bad, KeyError)[0])  # as it is with no handler
