"""Python's state in a wrapped function, where the framework runs one trace many times. Also `invalid`."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import gradwire
from tests.support.frameworks import FRAMEWORKS

X = np.array([1, 2], np.float32)


@pytest.mark.slow
def test_compiled_code_sees_a_closure_afresh_in_every_result_and_derivative(client):
    k = 1.0
    cube = gradwire.jax.wrap(client, lambda x: k * np.sum(x**3))
    tree = gradwire.jax.wrap(client, lambda x: {"square": k * x**2, "top": np.argmax(x)})

    @jax.jit
    def everything(x):
        def square(x):
            return tree(x)["square"]

        return [
            jax.hessian(cube)(x).diagonal(),
            square(x),
            jax.vmap(square)(x[None])[0],
            jax.grad(lambda x: square(x).sum())(x),
            jax.jvp(square, (x,), (x,))[1],
        ]

    right = np.array([6 * X, X**2, X**2, 2 * X, 2 * X**2])
    assert_allclose(everything(X), right)
    k = 5.0
    assert_allclose(everything(X), 5 * right)


def test_a_draw_that_one_trace_would_repeat_is_an_error(client):
    rng = np.random.default_rng(0)

    def noisy(x):
        return x * rng.random(x.shape)

    by_jax, by_torch = gradwire.jax.wrap(client, noisy), gradwire.torch.wrap(client, noisy)
    for run in (
        lambda: jax.jit(by_jax)(X),
        lambda: jax.vmap(by_jax)(X),
        lambda: torch.func.vmap(by_torch)(torch.tensor(X)),
    ):
        with pytest.raises(gradwire.UntraceableError, match=r"`rng`.*use gradwire\.random.*\n.*def noisy"):
            run()
    # One draw is right for all the rows of a Jacobian.
    jacobian, value = torch.func.jacrev(lambda x: (by_torch(x),) * 2, has_aux=True)(torch.tensor(X))
    assert_allclose(jacobian @ torch.tensor(X), value, rtol=1e-6)


def test_a_compiled_loss_draws_on_each_run(client):
    rng = np.random.default_rng(0)
    step = jax.jit(jax.value_and_grad(gradwire.jax.wrap(client, lambda x: np.sum(x * rng.random(2)))))
    (first, gradient), (second, _) = step(X), step(X)
    assert first != second
    assert first == pytest.approx(gradient @ X)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_an_invalid_item_may_give_nan(client, name):
    def roots(t):
        return np.linalg.cholesky(t[:, None, None])[:, 0, 0]

    wrap, t = getattr(gradwire, name).wrap, np.array([4.0, -1])
    (value,), gradient = FRAMEWORKS[name].vjp(wrap(client, roots, invalid="nan"), t, [np.ones(2)])
    assert_allclose([value, gradient], [[2, np.nan], [0.25, np.nan]])
    with pytest.raises(gradwire.InvalidArgumentError, match="wrap: invalid is 'skip'"):
        wrap(client, roots, invalid="skip")
