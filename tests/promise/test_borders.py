"""What is used, and what is constant, is known on both sides of a loop, a branch, a checkpoint or a custom rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import checkpoint, cond, scan, vmap

pytestmark = pytest.mark.filterwarnings("error::gradwire.NonFiniteGradientWarning")

Y, COUNTS = np.array([1, np.nan, 3]), np.array([0.0, 2, 8])


def rows(function, *xs, reverse=False):
    return scan(lambda _, row: (None, function(*row)), None, xs, reverse=reverse)[1]


def repeatedly(function, x, length=2):
    return scan(lambda x, _: (function(x), None), x, None, length=length)[0]


def summed(terms):
    return scan(lambda total, term: (total + term, None), 0.0, terms)[0]


def either(k, function, *xs):
    return cond(k > 0, function, lambda x, *_: x, *xs)


@gradwire.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

# Each has a loss, and its derivative at 0.5.
CASES = {
    "unused rows": (lambda k: np.nansum(rows(lambda y: (y - k) ** 2, Y)), -6),
    "unused rows, backwards": (lambda k: np.nansum(rows(lambda y: (y - k) ** 2, Y, reverse=True)), -6),
    "unused in a branch": (lambda k: np.nansum(either(k, lambda y: (y - k) ** 2, Y)), -6),
    "unused in a carry": (lambda k: np.nansum(repeatedly(lambda y: y * k, Y)), 4),
    "unused in two loops": (
        lambda k: np.nansum(rows(lambda y: rows(lambda y: (y - k) ** 2, y), np.stack([Y, Y]))),
        -12,
    ),
    "unused in a loop's branch": (lambda k: np.nansum(rows(lambda y: either(k, lambda y: (y - k) ** 2, y), Y)), -6),
    "unused under vmap": (lambda k: np.nansum(vmap(lambda y: cond(y < 2, lambda: y * k, lambda: (y - k) ** 2))(Y)), -4),
    "unused in a checkpoint": (lambda k: np.nansum(checkpoint(lambda y: repeatedly(lambda y: y * k, y, 5))(Y)), 1.25),
    "unused by a loop": (lambda k: rows(lambda x: np.where(np.isnan(x), 0, x), (Y - k) ** 2).sum(), -6),
    "unused by a branch": (lambda k: cond(k > 0, np.nansum, np.sum, (Y - k) ** 2), -6),
    "unused by every turn": (lambda k: (lambda x: rows(lambda i: x[i], np.array([0, 2])))((Y - k) ** 2).sum(), -6),
    "only for the other branch": (lambda k: cond(k > 0, lambda a, b: a, lambda a, b: b, 3 * k, np.sqrt(-k)), 3),
    "unused turns": (lambda k: scan(lambda x, y: (x * y * k, x), k, Y)[1][:2].sum(), 2),
    "a carry that is replaced": (lambda k: scan(lambda _, y: (y * k, None), np.sqrt(-k), Y)[0], 3),
    "constant rows": (lambda k: rows(np.sqrt, COUNTS * k).sum(), 3),
    "constant results": (lambda k: np.sqrt(rows(lambda n: n * k, COUNTS)).sum(), 3),
    "constant in a branch": (lambda k: either(k, np.sqrt, COUNTS * k).sum(), 3),
    "constant from a branch": (lambda k: np.sqrt(either(k, lambda n: n * k, COUNTS)).sum(), 3),
    "constant at first": (lambda k: scan(lambda x, n: (x + n * k, np.sqrt(x)), 0.0, COUNTS)[1].sum(), 1),
    "constant in a carry": (lambda k: np.sqrt(repeatedly(lambda n: n * k, COUNTS)).sum(), 18**0.5),
    "overflowed outside": (lambda k: summed(rows(lambda e: 1 / (1 + e), np.exp(np.array([2000.0, 0]) * k))), 0),
    "overflowed inside": (lambda k: (1 / (1 + rows(lambda n: np.exp(n * k), np.array([2000.0, 0])))).sum(), 0),
    "unused through a custom rule": (lambda k: np.nansum(square(Y - k)), -6),
    "constant through a custom rule": (lambda k: np.sqrt(square(COUNTS * k)).sum(), 10),
}


def both_modes(loss):
    return lambda k: (gradwire.grad(loss)(k), gradwire.jvp(loss, (k,), (1.0,))[1])


@pytest.mark.parametrize("name", CASES)
def test_op_by_op(local, name):
    loss, derivative = CASES[name]
    assert_allclose(local.function(both_modes(loss))(0.5), [derivative] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_compiled(client, name):
    loss, derivative = CASES[name]
    assert_allclose(client.grad(loss)(0.5), derivative)


def test_on_each_back_end(target):
    losses = [CASES[name][0] for name in ("unused rows", "unused in a branch")]
    assert_allclose(target.client.function(lambda k: [both_modes(loss)(k) for loss in losses])(0.5), -6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "curvature"), [("unused rows", 4), ("unused in a branch", 4), ("unused in a carry", 8)]
)
def test_second_derivatives(local, name, curvature):
    assert_allclose(local.hessian(CASES[name][0])(0.5), curvature)
    assert_allclose(local.grad(gradwire.grad(CASES[name][0]))(0.5), curvature)


def test_a_jacobian_keeps_its_rows_apart_in_a_loop(local):
    with pytest.warns(gradwire.NonFiniteGradientWarning, match="sqrt"):
        assert_allclose(local.jacobian(lambda x: rows(np.sqrt, x))(np.array([0.0, 4])), [[np.inf, 0], [0, 0.25]])


def test_a_backward_function_that_clips_gets_its_infinite_cotangent(local):
    clipping = gradwire.custom_vjp(lambda x: x)
    clipping.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -0.5, 0.5),))
    with pytest.warns(gradwire.NonFiniteGradientWarning):
        assert_allclose(local.grad(lambda x: np.sqrt(clipping(x[0])) + np.sqrt(x[1]))(np.zeros(2)), [0.5, np.inf])


@pytest.mark.parametrize(
    "loss",
    [
        lambda k: np.cos(repeatedly(np.sqrt, k, 1)),
        lambda k: either(k + 1, np.cos, np.sqrt(k)),
        lambda k: square(np.sqrt(k)),
        lambda k: np.sqrt(square(k)),
        lambda k: 1 / rows(lambda k: 1 / k, k[None])[0],
    ],
)
def test_a_derivative_that_is_zero_by_chance_still_hides_nothing(local, loss):
    with pytest.warns(gradwire.NonFiniteGradientWarning):
        assert np.isnan(local.grad(loss)(0.0))
