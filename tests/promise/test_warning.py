"""A gradient that is not finite still comes back, with a warning of where that began."""

import asyncio
import warnings

import numpy as np
import pytest

import gradwire
from gradwire import NonFiniteGradientWarning
from tests.support.runs import recorded_runs

X = np.array([[1.0, 4], [0, 9]])


def roots(x):
    scaled = 4 * x
    return np.sum(np.sqrt(scaled))


def masked(x):
    return np.where(x > 0, np.sqrt(x), 0).sum()


def test_it_names_the_op_the_line_and_the_element(target):
    with pytest.warns(NonFiniteGradientWarning, match=r"\(sqrt\).* at element \[1, 0\]\n.*np.sqrt\(scaled\)") as caught:
        value, gradient = target.client.value_and_grad(roots)(X)
    assert (caught[0].filename, caught[0].lineno) == (__file__, roots.__code__.co_firstlineno + 2)
    assert value == 12
    np.testing.assert_allclose(gradient, [[1, 0.5], [np.inf, 1 / 3]])


def test_it_is_given_once_for_each_place(client):
    with pytest.warns(NonFiniteGradientWarning) as caught:  # noqa: PT031
        for x in X, X, X[1], X.astype("f"):
            client.grad(roots)(x)
        client.grad(lambda x: np.arcsin(x).sum())(np.ones(2))
    assert ["sqrt" in str(each.message) for each in caught] == [True, False]


@pytest.mark.parametrize("way", ["future", "aio"])
def test_calls_that_do_not_block_are_mended_and_warned_of(client, way):
    def call(loss):
        method = client.grad(loss)

        async def awaited():
            return await method.aio(X)

        return method.future(X).result() if way == "future" else asyncio.run(awaited())

    np.testing.assert_allclose(call(masked), [[1 / 2, 1 / 4], [0, 1 / 6]])
    with pytest.warns(NonFiniteGradientWarning, match="sqrt"):
        assert call(roots)[1, 0] == np.inf
    with warnings.catch_warnings(action="error"), pytest.raises(NonFiniteGradientWarning):
        call(lambda x: np.sum(x**0.25))


def test_a_scaled_loss_that_overflows_16_bits_still_has_its_gradient(client):
    def loss(w, scale):
        return np.sum(w.astype(np.float32) ** 2) * scale

    with pytest.warns(NonFiniteGradientWarning, match=r"at element \[1\]"):
        np.testing.assert_array_equal(client.grad(loss)(np.float16([0.25, 2]), 2.0**16), [2**15, np.inf])


def test_a_value_that_is_not_finite_needs_no_warning(client):
    with warnings.catch_warnings(action="error"), recorded_runs() as runs:
        assert np.isnan(client.value_and_grad(roots)(-X)[0])
    assert runs == ["OFF"]


def test_only_a_gradient_that_is_not_finite_costs_more_runs_whatever_came_before(client):
    for loss, x, expected in [
        (masked, X + 1, ["OFF"]),
        (masked, X, ["OFF", "ON"]),
        (masked, X, ["OFF", "ON"]),
        (masked, X + 1, ["OFF"]),
        (roots, X + 1, ["OFF"]),
        (roots, X, ["OFF", "ON", "STRICT"]),
    ]:
        with warnings.catch_warnings(action="ignore"), recorded_runs() as runs:
            client.grad(loss)(x)
        assert runs == expected


def test_an_argument_that_changes_after_a_future_starts_is_not_read_again(client):
    x = X.copy()
    future = client.grad(masked, retrace=False).future(x)
    x[:] = 1
    np.testing.assert_allclose(future.result(), [[1 / 2, 1 / 4], [0, 1 / 6]])


def test_it_finds_the_line_inside_a_loop(client):
    def loss(x):
        return gradwire.scan(lambda total, row: (total + roots(row), None), 0.0, x)[0]

    with pytest.warns(NonFiniteGradientWarning, match=r"np.sqrt\(scaled\)"):
        client.grad(loss)(X)


def test_an_adapter_is_guarded_too(client):
    import torch

    import gradwire.torch

    x = torch.tensor(X, requires_grad=True)
    gradwire.torch.wrap(client, masked)(x).backward()
    gradwire.torch.wrap(client, lambda x: np.where(x > 0, np.sqrt(x), 0))(x).sum().backward()
    np.testing.assert_allclose(x.grad, [[1, 1 / 2], [0, 1 / 3]])


def test_a_large_gradient_is_flagged_only_if_an_element_is_not_finite_even_if_its_sum_overflows(local):
    x = np.ones(70_000)
    np.testing.assert_array_equal(local.grad(lambda x: np.sum(x * 1e308))(1e-300 * x), 1e308 * x)
    x[-1] = 0
    with pytest.warns(gradwire.NonFiniteGradientWarning, match="69999"):
        local.grad(lambda x: np.sum(np.sqrt(x)))(x)
