"""Decompositions at repeated values, and other places where the textbook's rule gives NaN."""

import numpy as np
import pytest
import scipy.special
from numpy.linalg import eigh, lstsq, norm, pinv, svd

import gradwire
from gradwire.scipy import linalg
from tests.support.samples import normal

G2, G3 = np.array([[1.0, 2], [3, 4]]), (np.arange(9) ** 2 / 8).reshape(3, 3)
I2, TURN = np.eye(2), np.array([[0, -0.5], [0.5, 0]])


def polar_factor(a):
    u, _, vh = svd(a)
    return np.sum(G2.astype(a.dtype) * (u @ vh))


def whole(a):
    u, s, vh = svd(a)
    return np.sum(G2 * (u @ np.diag(s) @ vh))


def rank_one(a):
    u, s, vh = svd(a)
    return np.sum(G3 * (s[0] * np.outer(u[:, 0], vh[0])))


def last_projector(vectors):
    return np.sum(G3 * np.outer(vectors[:, 2], vectors[:, 2]))


def logarithm(a):
    w, v = eigh(a)
    return np.sum((G2 + G2.T) * ((v * np.log(w)) @ v.T))


CASES = {
    "polar factor": (polar_factor, I2, TURN),
    "whole": (whole, I2, G2),
    "rank one": (rank_one, np.diag([2.0, 0, 0]), [[0, 0.125, 0.5], [1.125, 0, 0], [4.5, 0, 0]]),
    "projector": (
        lambda a: last_projector(eigh(a)[1]),
        np.diag([1.0, 1, 2]),
        [[0, 0, 2.5], [0, 0, 4.625], [2.5, 4.625, 0]],
    ),
    "logarithm": (logarithm, 2 * I2, [[1, 2.5], [2.5, 4]]),
    "huge": (polar_factor, np.diag(np.float32([2e20, 1e20])), TURN / 1.5e20),
    "complement": (
        lambda a: last_projector(svd(a)[0]),
        np.array([[1.0, 2], [3, 4], [5, 7]]),
        np.outer([1, 3, -2], [-0.63775510, 0.48214286]),
    ),
    "nuclear norm": (lambda a: norm(a, "nuc"), 3 * I2, I2),
    "singular lu": (
        lambda a: np.sum(G2 * linalg.lu_factor(a)[0]),
        np.array([[1.0, 2], [2, 4]]),
        [[-6.5, 4], [4.25, 0]],
    ),
    "expm": (lambda a: linalg.expm(a).sum(), np.array([[1.0, 1], [0, 1]]), np.e * np.array([[1.5, 1], [13 / 6, 1.5]])),
    "sqrtm": (lambda a: linalg.sqrtm(a).sum(), np.diag([4.0, 9]), [[1 / 4, 1 / 5], [1 / 5, 1 / 6]]),
    "lstsq": (lambda t: lstsq(t * np.ones((3, 2)), [1, 2, 3])[0].sum(), np.array(2.0), -0.5),
    "pinv": (lambda t: pinv(t * np.ones((3, 2))).sum(), np.array(2.0), -0.25),
    "cumprod": (lambda x: np.cumprod(x).sum(), np.array([5.0, 0, 2, 0]), [1, 15, 0, 0]),
    "repeated index": (lambda x: x[[2, 0, 2, 2]].sum(), np.ones(3), [1, 0, 3]),
    "einsum diagonal": (lambda a: np.einsum("ii,i->", a, [2, 5]), G2, np.diag([2, 5])),
    "log_ndtr": (lambda x: scipy.special.log_ndtr(x).sum(), np.array([-60.0, 9]), [60.0166574, 1.02797736e-18]),
    "gammaln": (lambda x: scipy.special.gammaln(x).sum(), np.array([0.001, 30]), [-1000.575572, 3.38443813]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_hard_case(target, case):
    loss, x, right = CASES[case]
    value, gradient = target.client.value_and_grad(loss)(x)
    assert value == pytest.approx(loss(x), rel=1e-6, abs=1e-12)
    np.testing.assert_allclose(gradient, right, rtol=1e-6, atol=0 if np.all(right) else 1e-7 * np.abs(right).max())


@pytest.mark.parametrize("case", CASES)
def test_a_hard_case_in_forward_mode(client, case):
    loss, x, right = CASES[case]
    change = np.random.default_rng(0).standard_normal(x.shape).astype(x.dtype)
    slope = client.function(lambda x, change: gradwire.jvp(loss, (x,), (change,))[1])(x, change)
    assert slope == pytest.approx(np.sum(change * right), rel=1e-5)


def adjoint(x):
    return x.conj().mT


def with_values(rng, values, shape, dtype, hermitian):
    """A stack of matrices whose values repeat only within rounding."""
    u, v = (np.linalg.qr(normal(rng, (*shape[:-2], n, len(values)), np.dtype(dtype))).Q for n in shape[-2:])
    return (u * values) @ adjoint(u if hermitian else v)


MIXER = np.sin(np.arange(36)).reshape(6, 6)
SPELLINGS = {
    "diag": lambda u, f, vh: u @ np.diag(f) @ vh,
    "diag on the right": lambda u, f, vh: u.dot(np.diag(f).dot(vh)),
    "multi_dot": lambda u, f, vh: np.linalg.multi_dot([u, np.diag(f), vh]),
    "columns": lambda u, f, vh: (u * f) @ vh,
    "rows": lambda u, f, vh: u @ (f[:, None] * vh),
    "quotient": lambda u, f, vh: u / (1 / f) @ vh,
    "both sides": lambda u, f, vh: (u * np.sqrt(f)) @ (np.sqrt(f)[:, None] * vh),
    "einsum": lambda u, f, vh: np.einsum("ik,k,kj->ij", u, f, vh),
    "einsum of columns": lambda u, f, vh: np.einsum("ik,jk,k->ij", u, vh.T, f),
    "after a matrix": lambda u, f, vh: MIXER[: len(u), : len(u)] @ u @ np.diag(f) @ vh,
    "before a matrix": lambda u, f, vh: u @ (f[:, None] * (vh @ MIXER[: vh.shape[1], : vh.shape[1]])),
    "before a vector": lambda u, f, vh: (u @ ((vh @ MIXER[0, : vh.shape[1]]) / f))[:, None],
    "batched": lambda u, f, vh: (u * f[..., None, :]) @ vh,
    "batched einsum": lambda u, f, vh: np.einsum("...ik,...k,...kj->...ij", u, f, vh),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("shape", "dtype"), [((4, 4), "d"), ((4, 4), "D"), ((6, 4), "D"), ((4, 5), "d")])
def test_a_function_of_a_matrix_with_repeated_values(client, spelling, shape, dtype):
    rng, hermitian = np.random.default_rng(0), shape[0] == shape[1]
    shape = (2, *shape) if "batched" in spelling else shape
    a = with_values(rng, [1, 1, 1, 2.5], shape, dtype, hermitian)
    weights, change = normal(rng, (2, *shape), a.dtype)

    def loss(a, power):
        if hermitian:
            values, u = eigh((a + adjoint(a)) / 2)
            vh = adjoint(u)
        else:
            u, values, vh = svd(a, full_matrices=False)
        scaled = np.exp(power * values / values.sum(-1, keepdims=True))
        return np.sum(weights * SPELLINGS[spelling](u, scaled, vh)).real

    da, d_power = client.grad(loss, (0, 1))(a, 3.0)
    right = (loss(a + 1e-6 * change, 3 + 1e-6) - loss(a - 1e-6 * change, 3 - 1e-6)) / 2e-6
    assert np.vdot(da, change).real + d_power == pytest.approx(right, rel=1e-6)


def test_a_subspace_has_a_derivative_where_its_vectors_have_none(client):
    def loss(a):
        lowest = eigh(a + a.T)[1][:, :2]
        return np.sum((G3 @ lowest) ** 2)

    a, change = np.diag([1.0, 1, 2]), np.random.default_rng(0).standard_normal((3, 3))
    right = (loss(a + 1e-6 * change) - loss(a - 1e-6 * change)) / 2e-6
    assert np.sum(client.grad(loss)(a) * change) == pytest.approx(right, rel=1e-6)


def by_a_loop(a):
    w, v = eigh(a)
    return sum(np.log(w[k]) * (v[:, k] @ G2 @ v[:, k]) for k in range(2))


@pytest.mark.parametrize(
    ("loss", "a", "words"),
    [
        (lambda a: np.sum(G2 * eigh(a)[1]), I2, "depends on which basis"),
        (lambda a: svd(a)[0][:, 0] @ G2[0], I2, "depends on which basis"),
        (by_a_loop, I2, "uses both those and their vectors; write it as V @"),
        (lambda a: ((eigh(a)[1] / eigh(a + I2)[0]) @ eigh(a)[1].T)[0, 1], I2, "with w from the same call"),
        (lambda a: (svd(a)[0][:, :2] * svd(a, compute_uv=False) ** 3 @ svd(a)[2])[0, 1], np.eye(3, 2), "same call"),
        (lambda a: linalg.sqrtm(a).trace(), np.diag([1.0, 0]), "is singular"),
        (lambda a: eigh(a)[1].real.sum(), np.array([[2, 1j], [-1j, 1]]), "their phases"),
        (lambda a: np.abs(np.linalg.eigvals(a)).sum(), np.array([[1.0, 1], [0, 1]]), "dependent within rounding"),
        (lambda a: linalg.sqrtm(a).sum(), -I2, "cast it to complex"),
    ],
)
def test_what_has_no_derivative_is_an_error(target, loss, a, words):
    with pytest.raises(gradwire.NotDifferentiableError, match=rf"{words}.*\n  at .*test_hard_cases"):
        target.client.grad(loss)(a)


def test_a_hessian_needs_no_derivative_of_the_columns_that_a_loss_leaves_out(client):
    def loss(a, full):
        return np.sum(np.arange(5.0) @ svd(a, full)[0][:, :2] ** 2)

    a = np.random.default_rng(0).standard_normal((5, 2))
    np.testing.assert_allclose(client.hessian(loss)(a, True), client.hessian(loss)(a, False), atol=1e-12)
