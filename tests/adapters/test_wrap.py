"""A whole loss as one op of each framework."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import gradwire
from tests.support.frameworks import FRAMEWORKS, paddle

W, DATA = np.array([[2.0, 1], [1, 3]]), np.arange(6.0).reshape(3, 2)


def loss(w, data, scale=1.0):
    return scale * np.sum(abs(data @ np.linalg.inv(w)) ** 2)


def by_torch(w, data, scale=1.0):
    return scale * ((data.to(w.dtype) @ torch.linalg.inv(w)).abs() ** 2).sum()


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize("w", [W, W.astype("f"), W + 1j * W.T[::-1]], ids=["double", "single", "complex"])
def test_value_and_gradient_take_one_round_trip(client, name, w):
    wrapped, held, g = getattr(gradwire, name).wrap(client, loss), client.hold(DATA), np.array(3, w.real.dtype)
    (value,), dw = FRAMEWORKS[name].vjp(lambda w: wrapped(w * 2, held, scale=0.5), w, [g])
    (right,), right_dw = FRAMEWORKS["torch"].vjp(lambda w: by_torch(w * 2, torch.tensor(DATA), 0.5), w, [g])
    np.testing.assert_allclose(value, right, rtol=1e-6, strict=True)
    np.testing.assert_allclose(dw, right_dw, rtol=1e-5, strict=True)
    assert [len(plan.results) for plan in client.sent] == [2]


def test_torch(client):
    wrapped, w, data = gradwire.torch.wrap(client, loss), torch.tensor(W, requires_grad=True), torch.tensor(DATA)
    scale, ws = torch.tensor(2.0, dtype=torch.float64, requires_grad=True), torch.stack([w, w.T + 1]).detach()
    assert torch.autograd.gradcheck(lambda w, scale: wrapped(w, data, scale=scale), (w, scale), check_batched_grad=True)
    assert {len(plan.results) for plan in client.sent} == {3}  # no gradient for the data
    with torch.no_grad():
        assert_close(wrapped(w, data.long()), by_torch(w, data))
    assert len(client.sent[-1].results) == 1
    for transform in (
        lambda f: func.vmap(func.grad(f), (0, None))(ws, data),
        lambda f: func.grad(lambda ws: func.vmap(f, (0, None))(ws, data).sin().sum())(ws),
        lambda f: func.jacrev(lambda ws: func.vmap(f, (0, None))(ws, data))(ws),
        lambda f: torch.autograd.grad(torch.compile(lambda w: f(w.exp(), data).log(), backend="aot_eager")(w), w),
    ):
        assert_close(transform(wrapped), transform(by_torch))
    for higher in func.hessian, func.jacfwd, lambda f: lambda w: torch.autograd.functional.hessian(f, w):
        with pytest.raises(gradwire.UnsupportedError, match=r"second derivatives|forward mode"):
            higher(lambda w: wrapped(w, data))(w)


def test_jax(client):
    wrapped, ws = gradwire.jax.wrap(client, loss), np.stack([W, W + 1])
    right = [client.grad(loss)(w, DATA) for w in ws]
    with jax.enable_x64():
        data = jax.numpy.asarray(DATA)
        np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(wrapped), (0, None)))(ws, data), right)
        assert len(client.sent[-1].results) == 2  # no gradient for the data
        np.testing.assert_allclose(jax.grad(lambda ws: jax.lax.map(lambda w: wrapped(w, data), ws).sum())(ws), right)
        assert jax.jit(wrapped)(W, data) == pytest.approx(loss(W, DATA))
        for higher in jax.hessian, jax.jacfwd, lambda f: jax.jacrev(jax.grad(f)):
            with pytest.raises((gradwire.UnsupportedError, TypeError), match=r"second derivatives|forward.mode"):
                higher(wrapped)(W, data)


def test_paddle(client):
    w, data = (paddle.to_tensor(each, stop_gradient=False) for each in (W, DATA))
    value = gradwire.paddle.wrap(client, loss)(w, data=data)
    gradients = paddle.grad(value, [w, data], create_graph=True)
    for got, right in zip(gradients, client.grad(loss, (0, 1))(W, DATA), strict=True):
        np.testing.assert_allclose(got.numpy(), right)
    with pytest.raises(OSError, match="second derivatives"):
        paddle.grad(gradients[0].sum(), w)


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize(
    "use",
    [
        lambda wrap, w: wrap(lambda w, more: np.sum(w @ more["w"][0]))(w, {"w": [w]}),
        lambda wrap, w: wrap(lambda x: np.sum(x @ w))(w),
        lambda wrap, w: wrap(lambda x: np.sum(x * w))(w),
    ],
)
def test_a_tensor_that_is_no_argument_of_its_own_is_refused(client, name, use):
    wrap = functools.partial(getattr(gradwire, name).wrap, client)
    with pytest.raises(Exception, match="an argument of its own"):
        FRAMEWORKS[name].vjp(lambda w: use(wrap, w * 2), W, [np.array(1.0)])
