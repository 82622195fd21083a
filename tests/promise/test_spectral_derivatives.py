"""Derivatives through singular values and eigenvalues where they repeat, vanish, or are very large or small."""

import numpy as np
import pytest
from numpy.linalg import eigh, eigvalsh, lstsq, pinv, svd
from numpy.testing import assert_allclose

import gradwire
from gradwire.scipy import linalg
from tests.support.samples import normal

TOLD = r".*\n  at .*test_spectral_derivatives"


def forward(function):
    return lambda t: gradwire.jvp(function, (t,), (1.0,))[1]


def second_derivatives(loss):
    """In each pair of modes."""
    return [outer(inner(loss)) for outer in (gradwire.grad, forward) for inner in (gradwire.grad, forward)]


def by_fitting(loss, order):
    """A derivative at 0, from a polynomial through nearby values."""
    points = np.linspace(-0.03, 0.03, 13)
    return np.polynomial.Polynomial.fit(points, [*map(loss, points)], 10).deriv(order)(0)


def test_a_pseudo_inverse_has_second_derivatives_at_repeated_values(target):
    x, d = np.array([[1.0, 1], [1, -1], [1, 1], [1, -1]]), np.arange(8).reshape(4, 2) / 8
    derivatives = second_derivatives(lambda t: np.sum(pinv(x + t * d)))
    assert_allclose(target.client.function(lambda t: [each(t) for each in derivatives])(0.0), [-0.15625] * 4)


def with_values(values, shape, dtype):
    """A matrix with those singular values, a direction to move it in, and weights."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    u, v = (np.linalg.qr(normal(rng, (n, len(values)), dtype)).Q for n in shape)
    return (u * values) @ v.conj().T, *normal(rng, (2, *shape), dtype)


FUNCTIONS = {
    "pinv": lambda a: pinv(a).T,
    "cut off": lambda a: pinv(a, 0.5).T,
    "lstsq": lambda a: lstsq(a, np.arange(len(a)) + a[:, 0])[0],
    "polar": lambda a: linalg.polar(a)[0] + linalg.polar(a, "left")[1][:, :1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "dtype"), [((5, 4), "d"), ((4, 6), "D"), ((4, 4), "d")])
@pytest.mark.slow
def test_higher_derivatives_at_repeated_values(client, local, name, shape, dtype):
    a, change, weights = with_values([3, 3, 1, 1], shape, dtype)

    def loss(t):
        return np.sum(weights * FUNCTIONS[name](a + t * change)).real

    derivatives = [forward(loss), forward(gradwire.grad(loss)), gradwire.grad(gradwire.grad(forward(loss)))]
    # Only the compiler recognises U Vᴴ.
    found = (client if name == "polar" else local).function(lambda t: [each(t) for each in derivatives])(0.0)
    assert_allclose(found, [by_fitting(loss, order) for order in (1, 2, 3)], rtol=1e-6)


def test_a_pseudo_inverse_of_low_rank_has_higher_derivatives(local):
    x, change, _ = with_values([2, 2], (4, 2), "d")

    def loss(t):
        return np.sum(pinv((x + t * change) @ (x - t * change).T, 1e-10) * np.arange(4))

    assert local.hessian(loss)(0.0) == pytest.approx(by_fitting(loss, 2), rel=1e-7)


def test_a_polar_factor_that_is_not_unique_has_no_derivative(client):
    with pytest.raises(gradwire.NotDifferentiableError, match="depends on which basis" + TOLD):
        client.grad(lambda a: linalg.polar(a)[0].sum())(np.diag([1.0, 0, 0]))


def by_hand(decomposition):
    u, s, vh = decomposition
    return ((u / s) @ vh)[0, 0]


# Each has the same value whatever the scale c of the matrix.
AT_ANY_SCALE = {
    "largest value": lambda a, c: svd(a)[1][0] / c,
    "eigenvalue": lambda a, c: eigvalsh(a)[1] / c,
    "vectors": lambda a, c: eigh(a)[1][0, 1] ** 2 + svd(a)[0][0, 0] ** 2,
    "function of svd": lambda a, c: by_hand(svd(a)) * c,
    "function of eigh": lambda a, c: by_hand((eigh(a)[1], eigh(a)[0], eigh(a)[1].T)) * c,
    "pinv": lambda a, c: pinv(a)[0, 0] * c,
    "polar": lambda a, c: linalg.polar(np.vstack([a, a[:1]]))[0][0, 0],
}


def check_at_extreme_scales(client, name, dtype, scale):
    def loss(t, c):
        return AT_ANY_SCALE[name](c * (np.diag([3, 1]).astype(dtype) + t * np.array([[0, 1], [1, 0]], dtype)), c)

    def second(t, c):
        slope = gradwire.grad(lambda t: loss(t, c))
        return gradwire.grad(slope)(t), forward(slope)(t)

    right = by_fitting(lambda t: loss(np.float64(t), 1.0), 2)
    for c in 1 / scale, scale:
        assert_allclose(client.function(second)(dtype(0), dtype(c)), [right] * 2, atol=20 * np.finfo(dtype).eps + 1e-9)


def test_the_largest_singular_value_has_its_second_derivative_at_any_scale(target):
    check_at_extreme_scales(target.client, "largest value", np.float64, 1e170)


@pytest.mark.slow
@pytest.mark.parametrize("name", AT_ANY_SCALE)
def test_second_derivatives_hold_at_extreme_scales(client, name):
    check_at_extreme_scales(client, name, np.float32, 1e25)


def test_the_root_of_a_singular_matrix_says_what_to_do(target):
    outer = np.outer([1.0, 2, 2], [1, 2, 2])
    for derivative in gradwire.grad, forward:
        with pytest.raises(gradwire.NotDifferentiableError, match="singular within rounding.* from eigh" + TOLD):
            target.client.function(derivative(lambda t: np.trace(linalg.sqrtm(t * outer))))(4.0)
    assert target.client.grad(lambda t: np.sqrt(eigvalsh(t * outer)[-1]))(4.0) == pytest.approx(0.75)


@pytest.mark.parametrize("function", [linalg.sqrtm, linalg.logm])
def test_rounding_does_not_hide_that_a_matrix_is_singular(local, function):
    for x in np.random.default_rng(0).standard_normal((8, 3, 2)):
        with pytest.raises(gradwire.NotDifferentiableError, match="is singular"):
            local.grad(lambda x: function(x @ x.T).sum())(x)


def test_a_badly_scaled_matrix_is_not_singular(local):
    gradient = local.grad(lambda d: np.trace(linalg.sqrtm(np.diag(d))))(np.array([1e-20, 1]))
    assert_allclose(gradient, [0.5e10, 0.5])


STATIONARY = [
    lambda a: eigh(a)[1][0, 0] ** 2,
    lambda a: eigh(a)[1][2, 0] ** 2,
    lambda a: svd(a)[0][0, 0] ** 2,
    lambda a: svd(a[:, :1])[0][1, 1] ** 2,
    lambda a: svd((a - np.diag([0, 1, 0]))[:2], full_matrices=False)[2][1, 1] ** 2,
    lambda a: gradwire.scan(lambda total, k: (total + svd(k * a)[2][1, 1] ** 4, None), 0.0, np.ones(2))[0],
]


@pytest.mark.parametrize("loss", STATIONARY)
def test_a_loss_that_is_stationary_in_an_arbitrary_basis_is_refused(local, loss):
    with pytest.raises(gradwire.NotDifferentiableError, match="depends on which basis"):
        local.grad(loss)(np.eye(3))


def test_a_null_space_keeps_its_derivative_and_a_null_vector_its_sign(local):
    a, change, _ = with_values([2, 1], (5, 2), "d")

    def loss(t):
        return np.sum(svd(a + t * change)[0][0, 2:] ** 2) + svd((a + t * change)[:3])[0][0, 2]

    assert_allclose(local.value_and_grad(loss)(0.0), [loss(0), by_fitting(loss, 1)])


def test_a_subspace_keeps_its_derivative_beside_such_a_loss(target):
    def loss(a, columns):
        return np.sum(eigh(a + a.T)[1][0, :columns] ** 2)

    a = np.array([[2.0, 1, 1], [1, 2, 1], [1, 1, 2]])
    value, gradient = target.client.value_and_grad(loss)(a, 2)
    assert value == pytest.approx(2 / 3)
    assert gradient[0, 1] == pytest.approx(by_fitting(lambda t: loss(a + t * np.outer(*np.eye(3)[:2]), 2), 1))
    with pytest.raises(gradwire.NotDifferentiableError, match="depends on which basis" + TOLD):
        target.client.grad(loss)(np.eye(3), 1)
