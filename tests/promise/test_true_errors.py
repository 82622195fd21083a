"""An error names the real cause, and what has no reason to fail does not."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, ndimage, optimize, signal

import gradwire

V = np.array([1.0, 2, 4])


@pytest.mark.parametrize(
    "solve",
    [
        lambda p: optimize.newton(lambda u: u * u - p, 2.0, fprime=lambda u: 2 * u),
        lambda p: optimize.newton(lambda u: u * u - p, 1.0),
        lambda p: optimize.golden(lambda u: (u - p) ** 2),
        lambda p: optimize.brent(lambda u: (u - p) ** 2),
        lambda p: optimize.minimize_scalar(lambda u: (u - p) ** 2, bounds=(0, 9)).x,
        lambda p: optimize.fixed_point(lambda u: np.cos(u) / p, 1.0),
        lambda p: optimize.brentq(lambda u: u * u - p, 0, 5),
        lambda p: optimize.bisect(lambda u: 1 if u * u > p else -1, 0, 5),
        lambda p: integrate.quad_vec(lambda u: u * p, 0, 1)[0],
    ],
)
def test_a_solver_does_not_give_the_derivative_of_its_iterations(local, solve):
    for method in local.grad, local.jacobian:
        with pytest.raises(gradwire.UntraceableError, match=r"of scipy.* has no derivative; .*\n  at .*true_errors"):
            method(lambda p: p * solve(p))(4.0)


def test_the_remedy_for_a_solver_gives_the_true_derivatives(local):
    def loss(p, root):
        for _ in range(2):
            root = root - (root * root - p) / (2 * root)
        return p * root

    assert (local.grad(loss)(4.0, 2.0), local.hessian(loss)(4.0, 2.0)) == pytest.approx((3, 0.375))


def test_a_solver_may_work_on_data_or_call_the_client(local):
    def loss(p, data):
        root = optimize.brentq(lambda u: u * u - data[2], 0, 5)
        return (p[0] - root) ** 2 if p[0] > -9 else p[0]

    assert optimize.minimize(local.value_and_grad(loss), [0.0], (V,), jac=True).x == pytest.approx(2)
    assert local.grad(lambda p: integrate.fixed_quad(lambda u: u * p, 0, p)[0])(4.0) == pytest.approx(24)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p: signal.lfilter([1.0], [1, p], V).sum(),
        lambda p: signal.lfilter([1.0], [1, 0.5], p * V).sum(),
        lambda p: np.fromiter([p, p], float).sum(),
        lambda p: ndimage.gaussian_filter(V, p).sum(),
        lambda p: math.exp(p),
        lambda p: np.histogram(p * V)[0].sum(),
    ],
)
def test_the_tracing_error_is_not_hidden_and_does_not_advise_a_wrong_fit(local, loss):
    with pytest.raises(gradwire.UntraceableError, match=r"\n  at .*true_errors") as caught:
        local.grad(loss)(0.5)
    assert "stop_gradient" not in str(caught.value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_option_at_its_default_is_no_error(local):
    def loss(w):
        stack = getattr(np, "row_stack", np.vstack)([w, 2 * w])
        return np.concatenate(stack, casting="same_kind").sum() + np.add(w, 1, casting="same_kind").sum()

    assert_allclose(local.grad(loss)(V), [4, 4, 4])


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_a_loss_may_be_any_array_of_one_element(client, shape):
    def loss(w):
        return np.sum(w**3).reshape(shape)

    value, gradient = client.value_and_grad(loss)(V)
    assert (value, value.shape) == (73, ())
    assert_allclose([gradient, client.function(gradwire.grad(loss))(V)], [3 * V**2] * 2)
    assert_allclose(client.hvp(loss)(V, V), 6 * V**2)
    assert_allclose(client.hessian(loss)(V).reshape(3, 3), np.diag(6 * V))
