"""The gradient through `cholesky`, `eigh` and their kind: Hermitian for a Hermitian variable, and else as was read."""

import numpy as np
import pytest
from numpy.linalg import cholesky
from numpy.testing import assert_allclose

import gradwire
from gradwire.scipy import linalg, stats

S = np.array([[4.0, 2, 0.5], [2, 5, -1], [0.5, -1, 3]])
E = np.array([[0.0, 1, 0], [0, 0, -2], [3, 0, 0.5]])
W, EYE = np.sin(np.arange(9.0)).reshape(3, 3), np.eye(3)

READERS = {
    "cholesky": cholesky,
    "upper": lambda a: cholesky(a, upper=True),
    "eigh": lambda a: np.linalg.eigh(a)[1] ** 2,
    "eigvalsh": lambda a: np.linalg.eigvalsh(a, "U") ** 2,
    "cho_factor": lambda a: linalg.cho_solve(linalg.cho_factor(a), W),
    "pos": lambda a: linalg.solve(a, W, assume_a="pos"),
    "sym": lambda a: linalg.solve(a, W, lower=True, assume_a="sym"),
    "pencil": lambda a: linalg.eigh(a, S + EYE)[0] + linalg.eigvalsh(S + EYE, a),
    "pinv": lambda a: np.linalg.pinv(a, hermitian=True),
    "normal": lambda a: stats.multivariate_normal.logpdf(W, cov=a),
}


def by_differences(loss, x):
    x = np.asarray(x)
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(loss(x + step) - loss(x - step)) / 2e-6 for step in steps], x.shape)


def symmetric(a):
    return (a + a.T) / 2


def check(client, losses, x, expected=lambda gradient: gradient):
    """In both modes. All the losses are in one program."""
    change = W if np.ndim(x) else 1.0

    def derivatives(x):
        return [(gradwire.grad(loss)(x), gradwire.jvp(loss, (x,), (change,))[1]) for loss in losses]

    for loss, (gradient, slope) in zip(losses, client.function(derivatives)(x), strict=True):
        right = expected(by_differences(loss, x))
        assert_allclose(gradient, right, atol=1e-7)
        assert slope == pytest.approx(np.sum(right * change), abs=1e-7)


def test_a_matrix_that_is_symmetric_by_chance_gets_the_derivative_of_what_was_read(target):
    def loss(t):
        return np.sum(cholesky(np.array([[4.0, 2], [2, 5]]) @ (np.eye(2) + t * np.array([[0.0, 1], [0, 0]]))))

    assert target.client.grad(loss)(0.0) == pytest.approx(0.5)
    check(target.client, [loss], 0.0)


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_of_a_triangle_follows_the_rule(local, reader):
    def loss(a):
        return np.sum(W * READERS[reader](a))

    check(local, [lambda t: loss(S + t * E), lambda t: loss(S * np.exp(t * E))], 0.0)
    check(local, [loss, lambda a: loss(2 * a + EYE)], S, symmetric)
    check(local, [loss], S + E / 9)


def total(a):
    return np.sum(W * cholesky(a))


def with_jitter(a):
    a = a.copy()
    a[np.diag_indices(3)] += 0.1
    return a


def in_a_loop(a):
    return gradwire.scan(lambda sum, shift: (sum + total(a + shift * EYE), None), 0.0, np.arange(3.0))[0]


def as_a_carry(a):
    return gradwire.scan(lambda k, _: (k * 0.5 + EYE, total(k)), a, np.arange(3))[1].sum()


def as_rows(a):
    return gradwire.scan(lambda _, k: (0.0, total(k)), 0.0, np.stack([a, 2 * a]))[1].sum()


KEPT = [
    lambda a: total(a.T / 3 + EYE),
    lambda a: total(a / np.trace(a)),
    lambda a: total(a * W[0] * W[0][:, None] + EYE),
    lambda a: total(with_jitter(a)),
    lambda a: total(a[np.ix_([2, 0, 1], [2, 0, 1])]),
    lambda a: gradwire.vmap(lambda scale: total(scale * a))(np.arange(1.0, 3)).sum(),
    lambda a: gradwire.cond(a[0, 0] > 0, total, lambda a: a[0, 0], a),
    gradwire.checkpoint(total),
    in_a_loop,
    as_a_carry,
    as_rows,
]


@pytest.mark.slow
def test_a_hermitian_variable_keeps_the_hermitian_gradient_scaled_or_shifted(local):
    check(local, KEPT, S, symmetric)


@pytest.mark.slow
def test_it_keeps_it_in_a_compiled_loop(target):
    assert_allclose(target.client.grad(in_a_loop)(S), symmetric(by_differences(in_a_loop, S)), atol=1e-7)


def test_what_is_built_from_a_hermitian_variable_gets_its_true_gradient(local):
    losses = [
        lambda x: total(S @ x),
        lambda x: total(x @ x.T),
        lambda x: total(np.tril(x)),
        lambda x: total(x * np.tri(3)),
        lambda x: total(x + E / 9),
        lambda x: total(S + np.diag(x[0])),
        lambda x: in_a_loop(S @ x),
    ]
    check(local, losses, EYE)


def test_each_variable_and_each_use_has_its_own_rule(local):
    def loss(a, t, b):
        return total(a + t * E + t * b) + np.sum(E * a)

    da, dt, _ = local.grad(loss, (0, 1, 2))(S, 0.0, W)
    assert_allclose(da, symmetric(by_differences(total, S)) + E, atol=1e-7)
    assert dt == pytest.approx(by_differences(lambda t: loss(S, t, W), 0.0), abs=1e-7)


def test_a_complex_hermitian_variable_and_a_stack_keep_it_too(local):
    a = S + 0.2j * (E - E.T)
    gradients = local.grad(lambda stack: total(2.0 * stack).real)(np.stack([a, a + np.triu(E, 1)]))
    assert_allclose(gradients[0], (gradients[1] + gradients[1].conj().T) / 2, atol=1e-14)
    assert not np.triu(gradients[1], 1).any()


def test_second_derivatives_follow_the_same_rule(local):
    def loss(t):
        return total(S + t * E)

    assert local.hessian(loss)(0.0) == pytest.approx((loss(1e-4) - 2 * loss(0) + loss(-1e-4)) / 1e-8, abs=1e-5)
    assert_allclose(local.hessian(total)(S), local.hessian(lambda a: total(symmetric(a)))(S), atol=1e-14)
    assert_allclose(local.hessian(in_a_loop)(S), local.hessian(lambda a: in_a_loop(symmetric(a)))(S), atol=1e-14)


def test_the_variable_of_an_inner_derivative_is_only_a_value_to_an_outer_one(local):
    slope = local.grad(lambda t: gradwire.value_and_grad(total)(S + t * E)[0])(0.0)
    assert slope == pytest.approx(by_differences(lambda t: total(S + t * E), 0.0), abs=1e-7)
