"""A smooth function has its true derivatives at the ties of the kinks that it is spelled with."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import grad, hessian, jacobian, jvp
from gradwire.scipy import stats
from gradwire.scipy.spatial.distance import cdist, pdist
from gradwire_graph.guards import Guards
from gradwire_graph.printer import show
from gradwire_graph.programs import expanded_program
from gradwire_graph.transforms import Expansion, value_and_grad

DATA = np.array([1.0, -2, 3])
ZEROS = np.zeros(2)
# The first four derivatives of log(1 + eˣ) at 0.
SOFTPLUS = [0.5, 0.25, 0, -0.125]


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def softplus_by_extremes(x):
    return np.maximum(x, 0) + np.log1p(np.exp(np.minimum(x, 0) - np.maximum(x, 0)))


def signed_log(x):
    return np.sign(x) * np.log1p(abs(x))


def matern(r):
    return (1 + math.sqrt(3) * r) * np.exp(-math.sqrt(3) * r)


def forward(function):
    return lambda x: jvp(function, (x,), (np.ones_like(x),))[1]


def by_max(values):
    return np.max(values) + np.log(np.sum(np.exp(values - np.max(values))))


def by_sorting(values):
    low, high = np.sort(values)
    return high + np.log1p(np.exp(low - high))


def by_argmax(values):
    at = np.argmax(values)
    return values[at] + np.log1p(np.exp(np.min(values) - values[at]))


def in_a_loop(x):
    return gradwire.scan(lambda total, scale: (total + softplus(x * scale) / 2, None), 0 * x, np.ones(2, x.dtype))[0]


def in_a_branch(x):
    return gradwire.cond(x > 0, lambda: x + np.log1p(np.exp(-abs(x))), lambda: np.log1p(np.exp(np.minimum(x, 0))))


def test_second_derivatives_at_zero(target):
    def program(w, x):
        stable = [hessian(lambda w, f=f: np.sum(f(w * DATA)))(w) for f in (softplus, softplus_by_extremes)]
        return stable, hessian(lambda x: np.sum(pdist(x[:, None]) ** 2))(x)

    stable, of_distances = target.client.function(program)(0.0, np.ones(2))
    assert_allclose(stable, [3.5, 3.5], rtol=1e-15)
    assert_allclose(of_distances, [[2, -2], [-2, 2]], rtol=1e-15)


def test_a_first_derivative_through_a_sign(target):
    value, gradient = target.client.value_and_grad(lambda x: np.sum(signed_log(x)))(np.array([0, -1, -0.0, 3]))
    assert_allclose(value, math.log(2), rtol=1e-15)
    assert_allclose(gradient, [1, 0.5, 1, 0.25], rtol=1e-15)


@pytest.mark.slow
def test_ties_in_loops_branches_and_batches(target):
    def program(x):
        return [gradwire.vmap(outer(grad(f)))(x) for f, outer in [(in_a_loop, grad), (in_a_branch, forward)]]

    x = np.array([0, 1.0], np.float32)
    assert_allclose(target.client.function(program)(x), [0.25 / np.cosh(x / 2) ** 2] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        softplus_by_extremes,
        lambda x: (x + abs(x)) / 2 + np.log1p(np.exp(-np.fabs(x))),
        lambda x: np.clip(x, 0, None) + np.log1p(np.exp(-np.copysign(x, 1))),
        lambda x: np.where(x > 0, x, 0) + np.log1p(np.exp(-abs(x))),
        lambda x: x * (x >= 0) + np.log1p(np.exp(np.where(np.signbit(x), x, -x))),
        lambda x: x * np.heaviside(x, 1) + np.log1p(np.exp(-x * np.sign(x))),
        lambda x: np.fmax(x, 0) + np.log1p(np.exp(-np.linalg.norm(np.stack([x])))),
        lambda x: x + x * np.floor(x / 2) + np.log1p(np.exp(-abs(x))),
        lambda x: np.maximum(x % 2, 0) + 2 * (x // 2) + np.log1p(np.exp(-abs(x))) - np.minimum(x, 0),
        lambda x: by_max(np.stack([x, 0 * x])),
        lambda x: by_sorting(np.stack([x, 0 * x])),
        lambda x: by_argmax(np.stack([x, 0 * x])),
        gradwire.checkpoint(softplus),
        lambda x: np.mean(gradwire.vmap(softplus)(np.stack([x, x]))),
    ],
)
def test_every_spelling_of_softplus(local, function):
    assert_allclose(local.hessian(function)(0.0), 0.25, rtol=1e-15)


@pytest.mark.slow
@pytest.mark.parametrize("function", [softplus, in_a_loop, in_a_branch])
def test_every_nesting(local, function):
    for outer, inner in itertools.product([grad, forward, jacobian], repeat=2):
        assert_allclose(local.function(outer(inner(function)))(0.0), 0.25, rtol=1e-15)
    assert_allclose(local.grad(grad(function))(0.0), 0.25, rtol=1e-15)


@pytest.mark.slow
def test_third_and_fourth_derivatives(local):
    derivative = softplus
    for transform, right in zip([grad, forward, grad, forward], SOFTPLUS, strict=True):
        derivative = transform(derivative)
        assert_allclose(local.function(derivative)(0.0), right, atol=1e-15)


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (lambda x: np.sum(np.cos(abs(x))), -np.eye(2)),
        (lambda x: np.sum(np.maximum(x, 0) ** 2 + np.minimum(x, 0) ** 2), 2 * np.eye(2)),
        (lambda x: np.sum(np.minimum(abs(x), 1) * (abs(x) - np.minimum(abs(x), 1) / 2)), np.eye(2)),
        (lambda x: np.sum(np.cos(np.clip(x % (2 * np.pi), 0, None))), -np.eye(2)),
        (lambda x: np.max(x) * np.min(x), [[0, 1], [1, 0]]),
        (lambda x: by_max(np.append(x, 0)), np.eye(2) / 3 - 1 / 9),
        (lambda x: np.maximum(x @ x, 0), 2 * np.eye(2)),
        (lambda x: np.where(x @ x > 0, np.expm1(x @ x), 0), 2 * np.eye(2)),
        (lambda x: softplus(x[0] * x[1]), [[0, 0.5], [0.5, 0]]),
        (lambda x: np.sum(softplus(x[:, None] - x)), np.eye(2) - 0.5),
        (lambda x: np.cos(np.linalg.norm(x)), -np.eye(2)),
        (lambda x: np.cosh(np.sqrt(x[0] ** 2 + 4 * x[1] ** 2)), np.diag([1, 4])),
        (lambda x: np.cos((x @ x) ** 0.5) * np.exp(x[0]), np.diag([0, -1])),
        (lambda x: np.hypot(*x) * np.sqrt(x @ x), 2 * np.eye(2)),
        (lambda x: np.sqrt(x[0] ** 2) * abs(x[0]), np.diag([2, 0])),
        (lambda x: np.sum(matern(cdist(np.diag(x), np.diag(x)))), -6 * np.eye(2)),
        (lambda x: np.std(x) ** 2, np.eye(2) - 0.5),
        (lambda x: np.exp(-((np.hypot(*x) / 2) ** 2)), -np.eye(2) / 2),
        (lambda x: 3 * np.sqrt(x @ x) * np.sqrt(x @ x), 6 * np.eye(2)),
        (lambda x: abs(x[0] + 2j * x[1]) ** 2 + np.linalg.norm(x) ** 4, np.diag([2, 8])),
        (lambda x: np.sum(cdist(x[:, None], x[:, None]) ** 2), 8 * np.eye(2) - 4),
        (lambda x: np.sum(pdist(x[:, None], "cityblock") ** 2), 4 * np.eye(2) - 2),
    ],
)
def test_hessians_at_zero(local, function, right):
    assert_allclose(local.hessian(function)(ZEROS), right, atol=1e-15)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_dtypes(local, dtype):
    got = local.hvp(lambda x: np.sum(softplus_by_extremes(x)))(ZEROS.astype(dtype), np.ones(2, dtype))
    assert_allclose(got, np.full(2, 0.25, dtype), strict=True)


def test_a_tie_that_an_outer_derivative_breaks(local):
    def slope(shift):
        return grad(lambda scale: scale * softplus_by_extremes(shift))(1.0)

    assert_allclose(local.hessian(slope)(0.0), 0.25)


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (signed_log, 1),
        (lambda x: np.where(x >= 0, 1, -1) * np.log1p(abs(x)), 1),
        (lambda x: np.where(x >= 0, 1, np.exp(-abs(x))) / (1 + np.exp(-abs(x))), 0.25),
        (lambda x: np.where(x > 0, x, 0) + np.log1p(np.exp(-abs(x))), 0.5),
        (lambda x: np.copysign(np.expm1(abs(x)), x), 1),
        (lambda x: (2 * np.heaviside(x, 1) - 1) * np.where(x >= 0, x, -x), 1),
        (lambda x: np.sign(x) * np.max(np.stack([x, -x])), 1),
        (lambda x: np.sign(x) * np.sqrt(4 * x * x), 2),
        (lambda x: np.sign(x) * np.hypot(3 * x, 4 * x), 5),
        (lambda x: np.sign(x) * np.maximum(abs(x) - 0 * x, 0), 1),
        (lambda x: gradwire.scan(lambda y, _: (signed_log(2 * y), None), x, None, length=3)[0], 8),
        (lambda x: np.modf(x)[0], 1),
        # These have a real kink or jump, and keep their conventions.
        (np.sign, 0),
        (lambda x: np.where(x > 0, x, 0) + abs(x), 0),
        (lambda x: np.sign(x) * x, 0),
        (lambda x: np.heaviside(x, 1) * x, 1),
        (lambda x: np.sign(x) * x + np.where(x > 0, x, 0), 0),
        (lambda x: np.sign(x) ** 2 * (x + 1), 0),
        (lambda x: (x + gradwire.stop_gradient(np.sign(x) - x) - 1) ** 2, -2),
    ],
)
def test_first_derivatives_through_a_sign(local, function, right):
    assert_allclose([local.grad(function)(0.0), local.function(forward(function))(0.0)], right, atol=1e-15)


def test_a_jump_in_one_result_leaves_the_others_smooth(local):
    assert local.jacobian(lambda x: np.stack([np.sign(x) * (x + 1), signed_log(x)]))(0.0).tolist() == [0, 1]


def test_a_sign_after_a_backward_function_that_is_not_linear(local):
    clipped = gradwire.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -0.5, 0.5),))
    assert local.grad(lambda x: signed_log(clipped(x)))(0.0) == 0.5


def test_a_gradient_keeps_its_conventions_beside_a_sign_and_under_another_derivative(local):
    def loss(x):
        return np.max(x) + np.where(x[0] > 0, x[0], 0)

    x, thirds = np.zeros(3), np.full(3, 1 / 3)
    assert_allclose(local.grad(lambda x: loss(x) + np.sign(x[0]) * x[0])(x), thirds)
    gradient, product = local.function(lambda x: jvp(grad(loss), (x,), (x + 1,)))(x)
    assert_allclose(gradient, thirds)
    assert not product.any()


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (abs, 0),
        (lambda x: x * abs(x), 0),
        (lambda x: np.maximum(x, 0) ** 2, 1),
        (lambda x: np.where(x > 0, x, np.expm1(x)), 0.5),
        (lambda x: softplus(x) + abs(x), 0.25),
        (lambda x: np.where(x >= 0, -x * x, -np.inf), -2),
        (lambda x: np.where(x >= 0, -x * x, np.nan), -2),
    ],
)
def test_a_real_kink_has_the_mean_of_its_sides_and_a_jump_the_branch_that_is_taken(local, function, right):
    assert local.hessian(function)(0.0) == right


@pytest.mark.slow
def test_a_branch_that_is_singular_at_its_tie_counts_only_if_it_is_taken(local):
    def loss(x):
        return np.sum(np.where(x > 0, np.sqrt(np.where(x > 0, x, 1)), x * x))

    for outer in forward, lambda function: grad(lambda x: np.sum(function(x))):
        assert local.function(outer(grad(loss)))(np.zeros(8)).tolist() == [2] * 8
    with pytest.warns(gradwire.NonFiniteGradientWarning):
        assert not np.isfinite(local.hessian(lambda x: np.where(x >= 0, x**1.5, 0))(0.0))


def test_a_second_derivative_at_the_end_of_a_distribution_is_that_from_inside(local):
    def at_ends(x):
        return stats.expon.cdf(x[0]) + stats.beta.pdf(x[1], 2, 2) + stats.binom.pmf(2, 3, x[2])

    assert_allclose(local.hessian(at_ends)(np.array([0.0, 0, 1])), np.diag([-1, -12, -12]), atol=1e-13)


def test_a_relu_network_has_a_finite_hessian(local):
    x, y = np.array([[0.0, 0], [1, -2], [3, 1]]), np.array([1.0, 0, 2])

    def loss(w):
        return np.sum((np.max(np.maximum(np.maximum(x @ w[0], 0) @ w[1], 0), axis=1) - y) ** 2)

    for w in np.zeros((2, 2, 2)), np.array([[[1.0, -1], [2, 1]], [[1, 2], [-1, 3]]]):
        got = local.hessian(loss)(w).reshape(8, 8)
        assert np.isfinite(got).all()
        assert_allclose(got, got.T)


@pytest.mark.parametrize(
    "distances",
    [
        lambda x: np.linalg.norm(x[:, None] - x, axis=-1),
        lambda x: np.linalg.norm(x[:, None] - x, 3, axis=-1),
        lambda x: np.sum(abs(x[:, None] - x), axis=-1),
        lambda x: np.hypot(*(x[:, None] - x).T),
        lambda x: cdist(x, x),
    ],
)
@pytest.mark.slow
def test_a_distance_that_stays_zero_has_no_part_in_a_hessian(local, distances):
    x = np.array([[0.0, 1], [3, 5]])
    right = local.hessian(lambda x: 2 * np.exp(-distances(x + 0)[0, 1]))(x)
    assert_allclose(local.hessian(lambda x: np.sum(np.exp(-distances(x))))(x), right, atol=1e-15, equal_nan=False)


@pytest.mark.parametrize(
    "function",
    [
        np.linalg.norm,
        lambda x: np.linalg.norm(x, 4) ** 2,
        lambda x: np.sum(pdist(np.stack([x, -x]))),
        lambda x: np.where(x[0] == 0, 1, np.sin(x[0]) / x[0]),
        lambda x: np.where(np.sqrt(x @ x) > 0, np.sin(np.sqrt(x @ x)) / np.sqrt(x @ x), 1),
    ],
)
@pytest.mark.slow
def test_a_second_derivative_that_cannot_be_had_is_not_finite_and_warns(local, function):
    with pytest.warns(gradwire.NonFiniteGradientWarning) as caught:
        assert not np.isfinite(local.hessian(function)(ZEROS)).all()
    assert caught[0].filename == __file__


def test_a_first_derivative_with_no_sign_of_a_variable_looks_for_no_ties(local):
    local.grad(lambda w, y: np.sum(softplus(w * np.sign(y)) + np.copysign(w, y)))(0.0, DATA)
    for how in Expansion(flag=True), Expansion(guards=Guards.ON):
        assert show(expanded_program(local.graphs[-1], [0], how)) == show(value_and_grad(local.graphs[-1], [0], how))


@pytest.mark.parametrize(
    "positive_part",
    [lambda w: np.sum(w[w > 0] ** 2), lambda w: w[0] ** 2 if w[0] > 0 else 0.0, lambda w: np.sum(w[~(w <= 0)] ** 2)],
)
def test_a_tie_that_python_decides_is_reported(local, positive_part):
    hessian = local.hessian(lambda w: positive_part(w) + np.sum(np.minimum(w, 0) ** 2))
    assert hessian(np.ones(1)).tolist() == [[2]]
    with pytest.warns(RuntimeWarning, match="Python decides a comparison of equal values"):
        hessian(np.zeros(1))
