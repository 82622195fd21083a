"""Solves, Cholesky factors and determinants, at singular matrices and the edges of the number formats."""

import itertools

import numpy as np
import pytest

import gradwire
from gradwire_proto import dtypes
from tests.support.oracle import joined
from tests.support.samples import normal, positive_definite


@pytest.fixture
def client(target):
    return target.client


def cofactors(a):
    right = np.empty_like(a)
    for i, j in np.ndindex(a.shape):
        right[i, j] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))
    return right


@pytest.mark.parametrize(
    ("x", "g", "right"),
    [
        (np.diag([0.0, 1, 2, 3]), 1, np.diag([6, 0, 0, 0])),
        (np.diag([0.0, 0, 2]), 1, np.zeros((3, 3))),
        ([[0.0]], 5, [[5]]),
        ([[1.0, 2], [2, 4]], 1, [[4, -2], [-2, 1]]),
        (np.eye(60, k=1), 1, -np.eye(60, k=-59)),  # every pivot is zero, and the rank is still n − 1
        (np.diag([2.0**-600] * 2), 1, np.diag([2.0**-600] * 2)),  # the determinant underflows
        (np.diag([2.0**600] * 3), 2.0**-600, np.diag([2.0**600] * 3)),  # and here it overflows
        (np.diag(np.float32([2.0**100, 2.0**100, 0])), 2.0**-100, np.diag([0, 0, 2.0**100])),
    ],
)
def test_det_where_its_inverse_or_value_is_of_no_use(client, x, g, right):
    np.testing.assert_array_equal(client.det_grad(x, float(g)), right)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT64, dtypes.COMPLEX128])
def test_det_of_sparse_matrices_of_every_rank(client, dtype):
    rng = np.random.default_rng(0)
    x = normal(rng, (300, 4, 4), dtype) * (rng.random((300, 4, 4)) < 0.35)
    assert set(np.linalg.matrix_rank(x)) >= {1, 2, 3, 4}
    right = np.conj([cofactors(each) for each in x])
    np.testing.assert_allclose(client.det_grad(x, np.ones(300)), right, atol=1e-12)
    np.testing.assert_allclose([client.det_grad(each, 1.0) for each in x[:20]], right[:20], atol=1e-12)


def test_choleskys_gradient_is_exactly_hermitian_and_reads_only_lower_triangles(client):
    rng = np.random.default_rng(0)
    factor = np.linalg.cholesky(positive_definite(rng, (5, 5), dtypes.COMPLEX128))
    g, junk = normal(rng, (5, 5), dtypes.COMPLEX128), np.triu(np.full((5, 5), np.nan), 1)
    dx = client.cholesky_grad(factor, g)
    np.testing.assert_array_equal(dx, dx.conj().T)
    np.testing.assert_array_equal(client.cholesky_grad(factor + junk, g + junk), dx)
    pair = [client.solve_triangular_grad(a, g, g, lower=True) for a in (factor, factor + junk)]
    np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(("count", "n", "value"), list(itertools.product([3, 40], [2, 30], [np.nan, np.inf])))
def test_a_matrix_with_nan_or_inf_gives_nan_and_spares_the_others(client, count, n, value):
    a, b, g = np.tile(np.eye(n), (count, 1, 1)), np.ones((count, n, 1)), np.ones(count)
    spoilt = a.copy()
    spoilt[1, 0, 0], spoilt[1, 1, 1] = value, 0  # singular too, which then is no error
    for call in (
        lambda a: joined(client.solve_grad(a, b, b)),
        lambda a: joined(client.solve_triangular_grad(a, b, b)),
        lambda a: client.cholesky_grad(a, np.ones_like(a)),
        lambda a: client.det_grad(a, g),
        lambda a: client.slogdet_grad(a, None, g),
    ):
        dx = call(spoilt)
        assert np.isnan(dx[1, 0]).all()
        np.testing.assert_array_equal(np.delete(dx, 1, 0), np.delete(call(a), 1, 0))


@pytest.mark.parametrize("count", [2, 40])
def test_a_singular_matrix_is_named(client, count):
    a = np.tile(np.eye(3), (count, 1, 1))
    a[1, 2] = a[1, 0]
    with pytest.raises(gradwire.NotDifferentiableError, match=r"solve_grad: matrix \[1\] is singular: pivot 2 is zero"):
        client.solve_grad(a, a, a)
