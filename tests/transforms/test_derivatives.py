"""Jacobians, Hessians and nested derivatives through a real server."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import gradwire
from tests.support.servers import serving

RNG = np.random.default_rng(0)
A, X = RNG.standard_normal((7, 3)), RNG.standard_normal(3)
CORNERS = np.fliplr(np.diag([1.0, -1, -1, 1])).reshape(2, 2, 2, 2)


@pytest.mark.parametrize(
    ("function", "at", "right"),
    [
        (lambda x: np.logaddexp(0, x), 0.0, 0.25),
        (lambda p: p[0] ** p[1], [2.0, 0], [[0, 0.5], [0.5, math.log(2) ** 2]]),
        (np.prod, [2.0, 0, 3], [[0, 3, 0], [3, 0, 2], [0, 2, 0]]),
        (lambda x: np.linalg.norm(x) ** 2, [0.0, 0], 2 * np.eye(2)),
        (np.linalg.det, np.zeros((2, 2)), CORNERS),
    ],
)
def test_hard_second_derivatives(target, function, at, right):
    x = np.array(at)
    assert_allclose(target.client.hessian(function)(x), right, atol=1e-15)
    by_reverse = target.client.function(gradwire.grad(lambda x: np.sum(gradwire.grad(function)(x))))(x)
    assert_allclose(by_reverse, np.sum(right, tuple(range(x.ndim))), atol=1e-15)


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (lambda x: np.cos(np.linalg.norm(x)), -np.eye(2)),
        (lambda x: np.sum(np.cos(abs(x))), -np.eye(2)),
        (lambda x: np.sum(abs(x) * abs(x)), 2 * np.eye(2)),
        (lambda x: np.std(x) ** 2, np.eye(2) - 0.5),
    ],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gradwire.NonFiniteGradientWarning")
def test_a_convention_at_a_kink_never_gives_a_wrong_second_derivative(client, function, right):
    def forward(function):
        return lambda x: np.stack([gradwire.jvp(function, (x,), (unit,))[1] for unit in np.eye(2)])

    def reverse(function):
        return lambda x: np.stack(
            [gradwire.grad(lambda x, i=i: np.ravel(function(x))[i])(x) for i in range(np.size(function(x)))]
        )

    for outer, inner in itertools.product([forward, reverse], repeat=2):
        got = client.function(outer(inner(function)))(np.zeros(2)).reshape(2, 2)
        assert (np.isnan(got) | np.isclose(got, right)).all()


@pytest.mark.parametrize("a", [A, A[:2], A[:1], A[:0]], ids=["by columns", "by rows", "one row", "none"])
def test_a_jacobian(target, a):
    got = target.client.jacobian(lambda x, a: np.sin(a @ x))(X, target.client.hold(a))
    assert_allclose(got, np.cos(a @ X)[:, None] * a, atol=1e-15, strict=True)


def test_a_jacobian_is_a_tree_of_trees(client):
    def function(p, scale):
        return {"u": scale * p["x"] ** 2, "v": np.sum(p["x"]) * p["t"]}, p["t"] + 1

    got, aux = client.jacobian(function, (0, 1), has_aux=True)({"x": X, "t": 2.0}, np.float32(3))
    assert aux == 3
    assert_allclose(got["u"][0]["x"], np.diag(6 * X))
    assert_allclose([got["u"][1], got["u"][0]["t"], got["v"][0]["x"]], [X**2, [0] * 3, [2] * 3], rtol=1e-6)
    assert_allclose([got["v"][0]["t"], got["v"][1]], [X.sum(), 0])


def peak(p, t):
    height, centre, width = p["peak"]
    return {"y": height * np.exp(-(((t - centre) / width) ** 2)) + p["base"] * p["slope"][1, 0] * t, "t": 2 * t}


def test_a_curve_fit_has_a_column_for_each_parameter(target):
    p, t = (
        {"peak": np.array([3, 0.4, 0.2]), "base": 1.5, "slope": np.array([[9.0, 8], [7, 6]])},
        np.linspace(0, 1, 4099),
    )
    got = target.client.jacobian(peak)(p, t)
    z, by_slope = (t - 0.4) / 0.2, np.zeros((len(t), 2, 2))
    by_slope[:, 1, 0] = 1.5 * t
    assert_allclose(got["y"]["peak"], np.exp(-(z**2))[:, None] * np.stack([z**0, 30 * z, 30 * z**2], 1), atol=1e-14)
    assert_allclose(got["y"]["base"], 7 * t, strict=True)
    assert_allclose(got["y"]["slope"], by_slope, strict=True)
    assert not any(block.any() for block in got["t"].values())


@pytest.mark.parametrize(
    "model",
    [
        lambda p, t: np.where(t > p[2], p[0] * np.sqrt(t - p[2]), p[-2] ** 2),
        lambda p, t: np.concatenate([p[0] * t, [p[1] * p[2]]]),
        lambda p, t: (p[::-1][0] * np.sin(p[1:2] * t)).astype(np.float32),
        lambda p, t: p[0] / np.sum(p * t[:, None], axis=1, initial=1),
        lambda p, t: np.sin(np.stack([t, t**2], 1) @ p[1:]) * np.sqrt(p * [1, 0, 1])[0],
        lambda p, t: np.stack([t, t**2], 1) @ p[1:] * np.broadcast_to(p[1:], (len(t), 2))[0, 0] + p[0],
        lambda p, t: np.cumsum(p[0] * np.cos(p[2] * t)) + np.cumsum(p)[1] * t,
        lambda p, t: gradwire.scan(lambda c, x: (c * p[2] + x, c), p[1], t)[1] + p[0] * t,
        lambda p, t: gradwire.vmap(lambda shift: gradwire.jacobian(lambda p: p[0] * np.cos(p[1] * t + shift))(p))(
            t[:2]
        ),
    ],
    ids=["guarded", "joined", "sliced twice", "whole", "a product", "broadcast", "totals", "a loop", "nested"],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_long_columns_are_those_that_jvp_gives(local, model):
    p, t = np.array([2.0, 3, 0.5]), np.linspace(0, 1, 4100)
    columns = [local.function(lambda p, v: gradwire.jvp(lambda p: model(p, t), (p,), (v,))[1])(p, v) for v in np.eye(3)]
    assert_allclose(local.jacobian(lambda p: model(p, t))(p), np.stack(columns, -1), rtol=1e-6, equal_nan=False)


def test_complex_jacobians(target):
    z, client = X + 1j * X[::-1], target.client
    assert_allclose(client.jacobian(lambda x: np.exp(1j * x))(X), np.diag(1j * np.exp(1j * X)))
    assert_allclose(client.jacobian(lambda z: abs(z) ** 2)(z), np.diag(2 * z))
    assert_allclose(client.jacobian(np.sin, holomorphic=True)(z), np.diag(np.cos(z)))
    assert_allclose(client.hessian(lambda z: np.sum(z**3), holomorphic=True)(z), np.diag(6 * z))
    assert_allclose(client.hvp(lambda z: np.sum(z * z).real)(z, 1j * z), 2 * np.conj(1j * z))
    with pytest.raises(gradwire.InvalidArgumentError, match="holomorphic=True"):
        client.jacobian(np.conj)(z)


def test_a_jacobian_is_cut_into_chunks_that_fit(cpu_backend):
    x, t = RNG.standard_normal(150), np.linspace(0, 1, 150)

    def function(x):
        return np.linalg.solve(np.diag(2 + x**2) + np.outer(t, t), t)

    matrix = np.diag(2 + x**2) + np.outer(t, t)
    right = -np.linalg.inv(matrix) * 2 * x * np.linalg.solve(matrix, t)
    # All the columns at once would hold a matrix for each, which is 27 MB.
    with serving(cpu_backend, max_call_bytes=6 << 20) as server, gradwire.Client(server.address) as client:
        assert_allclose(client.jacobian(function)(x), right, atol=1e-13)


@pytest.mark.parametrize(
    ("method", "second"), [("trust-exact", "hess"), ("trust-ncg", "hessp"), ("trust-constr", "hessp")]
)
def test_scipy_takes_them_as_they_stand(client, method, second):
    def rosenbrock(x, weight):
        return np.sum(weight * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    options = {second: (client.hessian if second == "hess" else client.hvp)(rosenbrock, retrace=False)}
    result = scipy.optimize.minimize(rosenbrock, np.zeros(3), (10.0,), method, client.jacobian(rosenbrock), **options)
    assert_allclose(result.x, 1, rtol=1e-3)


def test_a_sixth_derivative(client):
    function = np.sin
    for order in range(6):
        function = gradwire.grad(function) if order % 2 else gradwire.jacobian(function)
    assert_allclose(client.function(function)(0.3), -math.sin(0.3))


def test_an_inner_derivative_is_not_confused_with_an_outer(client):
    assert client.grad(lambda x: x * gradwire.grad(lambda y: x + y)(x))(3.0) == 1
    assert client.grad(lambda x: x * gradwire.jvp(lambda y: x * y, (2.0,), (1.0,))[1])(3.0) == 6


def test_vjp_and_jvp(target):
    def both(x, u, v):
        y, pull_back, aux = gradwire.vjp(lambda x: ({"y": np.sin(A @ x)}, 2 * x), x, has_aux=True)
        return y["y"], aux, pull_back({"y": u})[0], gradwire.jvp(lambda x: np.sin(A @ x), (x,), (v,))[1]

    jacobian, u = np.cos(A @ X)[:, None] * A, A[:, 0]
    for got, right in zip(
        target.client.function(both)(X, u, A[0]), (np.sin(A @ X), 2 * X, u @ jacobian, jacobian @ A[0]), strict=True
    ):
        assert_allclose(got, right)


def test_stop_gradient(client):
    def function(x):
        return np.sum(x**2 * gradwire.stop_gradient({"x": x})["x"])

    assert_allclose(client.hessian(function)(X), np.diag(2 * X))
    assert function(X) == np.sum(X**2 * X)


@gradwire.custom_vjp
def softplus(x):
    return np.log(1 + np.exp(x))


softplus.defvjp(lambda x: (softplus(x), (x, softplus(x))), lambda saved, g: (g * np.exp(saved[0] - saved[1]),))


def test_a_custom_vjp_has_derivatives_of_every_order(target):
    s, total = 1 / (1 + np.exp(-X)), lambda x: np.sum(softplus(x))
    assert_allclose(target.client.grad(total)(X), s)
    assert_allclose(target.client.hessian(total)(X), np.diag(s * (1 - s)), atol=1e-15)
    third = gradwire.vmap(gradwire.grad(gradwire.grad(gradwire.grad(softplus))))
    assert_allclose(target.client.function(third)(X), s * (1 - s) * (1 - 2 * s))
    assert_allclose(softplus(X), np.logaddexp(0, X))


def test_a_custom_vjp_need_not_be_linear(client):
    clipped = gradwire.custom_vjp(lambda limit, x, unused: x, nondiff_argnums=(0,))
    clipped.defvjp(lambda limit, x, unused: (x, None), lambda limit, _, g: (np.clip(g, -limit, limit), None))
    assert_allclose(client.grad(lambda x: np.sum(clipped(0.5, x, {"a": x}) ** 2))(X), np.clip(2 * X, -0.5, 0.5))
    assert_allclose(client.jacobian(lambda x: A @ clipped(0.5, x, x))(X), np.clip(A, -0.5, 0.5))
    with pytest.raises(gradwire.UnsupportedError, match="not linear"):
        client.function(lambda x: gradwire.jvp(lambda x: clipped(0.5, x, x), (x,), (x,)))(X)


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "jacobian", "hessian"])
def test_outside_a_trace_a_derivative_says_to_use_the_client(name):
    with pytest.raises(gradwire.UntraceableError, match=rf"use client\.{name}\b"):
        getattr(gradwire, name)(np.sin)(1.0)


def test_a_graph_that_would_blow_up_is_refused(client):
    function = np.tanh
    for _ in range(19):
        function = gradwire.grad(function)
    with pytest.raises(gradwire.TooLargeError, match="derivatives would take about"):
        client.function(function)(0.5)
    with pytest.raises(gradwire.TooLargeError, match="nested only 20 deep"):
        client.function(gradwire.grad(gradwire.grad(function)))(0.5)
    with pytest.raises(gradwire.TooLargeError, match="--max-call"):
        client.hessian(lambda x: np.sum(x**3))(np.zeros(200_000))


def test_a_large_jacobian_is_mended_or_warned_of_like_a_small_one(target):
    """The client looks at its sum first. That overflows here, though no element does."""
    t = np.linspace(-1, 1, 40_001)
    huge = target.client.jacobian(lambda p, t: p[0] * t + p[1] * 1e308)(np.ones(2), t)
    assert_allclose(huge, np.stack([t, np.full_like(t, 1e308)], 1), strict=True)

    def root(p, t):
        return p[0] * np.sqrt(p[1] * t)

    positive = np.maximum(t, 0)
    guarded = target.client.jacobian(lambda p, t: np.where(t > 0, root(p, t), 0))(np.ones(2), t)
    assert_allclose(guarded, np.sqrt(positive)[:, None] * [1, 0.5])
    with pytest.warns(gradwire.NonFiniteGradientWarning, match="sqrt"):
        spoilt = target.client.jacobian(root)(np.ones(2), t)
    assert np.isnan(spoilt[0]).all()
