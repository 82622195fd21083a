"""With invalid="nan", an item that fails gets NaN, and the others get what they would have alone."""

import pickle

import numpy as np
import pytest

import gradwire
from gradwire import cond, grad, jvp, scan, vmap
from gradwire.scipy import linalg

GOOD, BAD = 0.5, 1.0


def pair(t, n=2):
    """Positive definite below 1, and singular there."""
    return (1 - t) * np.eye(n) + t


FAILING = {
    "cholesky": lambda t: np.sum(np.linalg.cholesky(pair(t))),
    "inv": lambda t: np.sum(np.linalg.inv(pair(t)) ** 2),
    "solve": lambda t: np.linalg.solve(pair(t), np.arange(2.0))[0],
    "triangular": lambda t: linalg.solve_triangular((1 - t) * np.eye(2), np.ones(2))[0],
    "large": lambda t: np.sum(np.log(np.diag(np.linalg.cholesky(pair(t, 24))))),
    "complex": lambda t: np.sum(abs(np.linalg.inv(pair(t) * 1j))),
    "logm": lambda t: np.sum(linalg.logm(pair(t)) ** 2),
    "index": lambda t: (t * np.arange(1.0, 4))[(3 * t).astype(int)] ** 2,
}


def with_derivatives(function):
    return lambda t: np.stack([function(t), grad(function)(t), jvp(function, (t,), (1.0,))[1]])


def test_only_the_item_that_fails_is_nan_and_so_are_its_derivatives(target):
    def everything(t):
        return np.stack([with_derivatives(function)(t) for function in FAILING.values()])

    found = target.client.function(vmap(everything), invalid="nan")(np.array([GOOD, BAD, GOOD]))
    assert np.isnan(found[1]).all()
    for function, *items in zip(FAILING.values(), found[0], found[2], strict=True):
        slope = (function(np.float64(GOOD + 1e-6)) - function(np.float64(GOOD - 1e-6))) / 2e-6
        np.testing.assert_allclose(items, [[function(np.float64(GOOD)), slope, slope]] * 2, rtol=1e-6)


def test_a_sampler_goes_on_past_proposals_that_fail(target):
    def chain(start, steps):
        def turn(t, step):
            density = cond(step > 0, FAILING["cholesky"], lambda t: t, t + step)
            return np.where(np.isnan(density), t, t + step), density

        return scan(turn, start, steps)

    steps = np.array([[0.25, 2, 0.25], [-3, 0.5, 3]])
    ends, densities = target.client.function(vmap(chain), invalid="nan")(np.zeros(2), steps)
    assert ends.tolist() == [0.5, 0.0]
    assert np.isnan(densities).tolist() == [[False, True, False], [False, True, False]]


@pytest.mark.parametrize("retrace", [True, False])
def test_every_method_takes_it(local, retrace):
    def loss(w):
        return FAILING["cholesky"](w[0])

    w, options = np.array([2.0]), {"retrace": retrace, "invalid": "nan"}
    assert np.isnan(local.value_and_grad(loss, **options)(w)[0])
    for method in local.grad, local.function, local.jacobian, local.hessian:
        assert np.isnan(method(loss, **options)(w)).all()
        with pytest.raises(np.linalg.LinAlgError):
            method(loss, retrace=retrace)(w)
    assert np.isnan(local.hvp(loss, **options)(w, w)).all()


@pytest.mark.parametrize("invalid", ["NaN", None, True, np.nan, np.array(["nan", "nan"])])
def test_any_other_value_is_refused(local, invalid):
    for method in local.value_and_grad, local.grad, local.function, local.jacobian, local.hessian, local.hvp:
        with pytest.raises(gradwire.InvalidArgumentError, match=r"invalid is .*; expected 'raise' or 'nan'"):
            method(np.sum, invalid=invalid)


def test_it_survives_a_pickle(client):
    inverse = pickle.loads(pickle.dumps(client.function(np.linalg.inv, invalid="nan")))
    np.testing.assert_array_equal(inverse(np.array([[[2.0]], [[0.0]]])).ravel(), [0.5, np.nan])


def test_python_sees_the_nan_and_no_handler_runs(client):
    def loss(t, data):
        try:
            here, there = np.linalg.cholesky(data), np.linalg.cholesky(pair(t))
        except np.linalg.LinAlgError:
            return t
        return 3 * t if np.isnan(here[0, 0]) and np.isnan(there[0, 0]) else 2 * t

    assert client.grad(loss, invalid="nan")(2.0, -np.eye(2)) == 3


def test_the_floats_that_come_from_an_invalid_integer_are_nan(client):
    def picks(x, labels, i):
        edited = x.copy()
        edited[i] = 0
        return x[i], x[0, i], x[labels[i], 1], 2 ** (1 - i) * x[0, 1], edited

    x, nan = np.arange(6.0).reshape(3, 2), np.nan
    found = client.function(vmap(picks, (None, None, 0)), invalid="nan")(x, np.array([2, 1, 0]), np.array([1, 3, -2]))
    np.testing.assert_array_equal(found[0], [[2, 3], [nan, nan], [2, 3]])
    np.testing.assert_array_equal(found[1:4], [[1, nan, 0], [3, nan, 3], [1, nan, 8]])
    assert np.isnan(found[4]).mean((1, 2)).tolist() == [0, 1, 0]


def test_an_invalid_integer_that_is_returned_still_raises(local):
    take = local.function(lambda labels, i: labels[i], invalid="nan")
    assert take(np.arange(3), np.array([-1])) == 2
    with pytest.raises(IndexError):
        take(np.arange(3), np.array([3]))
