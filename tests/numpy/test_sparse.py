"""SciPy's sparse matrices as data."""

import numpy as np
import pytest
from scipy import sparse

import gradwire

DENSE = np.array([[0, 2.0, 0], [0, 0, 0], [3, 0, -1], [0, 5, 4]])
FORMATS = [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.dia_matrix, sparse.lil_array]


def loss(w, a):
    column = w[:, 0]
    return np.sum(np.sin(a @ w)) + np.sum((w.T @ a.T) ** 2) + (a.T @ (a @ column)) @ column


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("way", ["argument", "held", "closure"])
def test_products_on_either_side(client, kind, way):
    a, w = kind(DENSE), np.random.default_rng(0).standard_normal((3, 2))
    if way == "closure":
        value, gradient = client.value_and_grad(lambda w: loss(w, a))(w)
    else:
        value, gradient = client.value_and_grad(loss)(w, client.hold(a) if way == "held" else a)
    assert value == pytest.approx(loss(w, a))
    np.testing.assert_allclose(gradient, client.grad(loss)(w, DENSE))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, complex])
def test_a_large_matrix_of_any_dtype_with_repeated_elements(target, dtype):
    rng = np.random.default_rng(0)
    a = sparse.coo_array((rng.integers(1, 3, 60_000).astype(dtype), rng.integers(0, [[9000], [50]], (2, 60_000))))
    x, weights = rng.standard_normal(50), rng.standard_normal(a.shape[0])
    value, gradient = target.client.value_and_grad(lambda x, a: (weights @ (a @ x)).real)(x, a)
    assert value == pytest.approx((weights @ (a @ x)).real)
    np.testing.assert_allclose(gradient, (a.T @ weights).real)


def test_under_transforms_and_with_one_trace_for_many_matrices(client):
    a, x = sparse.csr_array(DENSE), np.ones(3)
    np.testing.assert_array_equal(client.hessian(lambda x, a: np.sum((a @ x) ** 2) / 2)(x, a), DENSE.T @ DENSE)
    np.testing.assert_array_equal(client.function(gradwire.vmap(lambda x: a @ x))(np.eye(3)), DENSE.T)
    step = client.grad(lambda x, a: np.sum(a @ x), retrace=False)
    for each in a, a[::-1, ::-1] * 2, a[:2], sparse.csr_array((4, 3)):
        np.testing.assert_array_equal(step(x, each), each.sum(0))


def test_a_star_is_a_product_only_for_scipys_matrix_class(client):
    step = client.grad(lambda x, a: np.sum(a * x))
    assert step(np.ones(3), sparse.csr_matrix(DENSE)).tolist() == [3, 7, 3]
    with pytest.raises(gradwire.UntraceableError, match="cannot be multiplied elementwise"):
        step(np.ones(3), sparse.csr_array(DENSE))
    with pytest.raises(gradwire.InvalidArgumentError, match=r"shapes \(4, 3\) and \(4,\) do not match"):
        step(np.ones(4), sparse.csr_matrix(DENSE))


@pytest.mark.parametrize("held", [False, True])
def test_scipys_own_operations_and_a_traced_scale(client, held):
    def loss(x, a, rows):
        changed = a[1:], a[rows], a / 2, -a, a + a, 2 * a, a.T @ a, a.multiply(a), a * x[0]
        return sum(np.sum(each @ x) for each in changed)

    a, x, rows = sparse.csr_array(DENSE), np.array([1.0, 2, 3]), np.array([3, 0])
    value, gradient = client.value_and_grad(loss)(x, client.hold(a) if held else a, rows)
    assert value == loss(x, a, rows)
    np.testing.assert_allclose(gradient, [(loss(x + dx, a, rows) - loss(x - dx, a, rows)) / 2 for dx in np.eye(3)])


def test_outside_a_loss_a_held_matrix_acts_as_scipys(client):
    with client.hold(sparse.csr_array(DENSE)) as held:
        assert (held.shape, held.nnz, (held @ np.ones(3)).tolist()) == ((4, 3), 5, [2, 0, 2, 9])
        np.testing.assert_array_equal(held.toarray(), DENSE)
    with pytest.raises(gradwire.InvalidArgumentError, match="closed"):
        client.grad(loss)(np.ones((3, 2)), held)
