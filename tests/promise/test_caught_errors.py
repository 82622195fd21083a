"""Which errors a loss's own handler may take. That never depends on how an error is worded."""

import numpy as np
import pytest

import gradwire

A = np.array([[2.0, 1], [1, 2]])


def falling_back(attempt, error):
    def loss(a):
        try:
            return np.sum(attempt(a))
        except error:
            return np.sum(3 * a)

    return loss


@pytest.mark.parametrize(
    "attempt",
    [
        lambda a: a + np.ones(3),
        lambda a: a @ np.ones((3, 3)),
        lambda a: np.linalg.solve(a, np.ones((3, 3))),
        lambda a: np.linalg.inv(a[:1]),
        lambda a: np.linalg.cholesky(a[0]),
        lambda a: np.concatenate([a, np.ones((1, 3))]),
        lambda a: np.broadcast_to(a, (3, 3)),
        lambda a: a[:0].max(),
    ],
)
def test_shapes_that_numpy_refuses_too_go_to_the_handler(local, attempt):
    loss = falling_back(attempt, (ValueError, np.linalg.LinAlgError))
    value, gradient = local.value_and_grad(loss)(A)
    assert (value, gradient.tolist()) == (loss(A), [[3, 3], [3, 3]])


def test_a_shape_that_only_gradwire_refuses_stays_an_error(local):
    loss = falling_back(lambda a: np.linalg.svd(a[:0])[2], ValueError)
    assert loss(A) == 2
    with pytest.raises(gradwire.InvalidArgumentError, match="an empty matrix has no complete factors"):
        local.grad(loss)(A)


def test_a_handler_finds_numpys_words_for_a_singular_matrix(client):
    def loss(a):
        try:
            return np.linalg.inv(a).sum()
        except np.linalg.LinAlgError as error:
            return a.sum() * (2 if "Singular matrix" in str(error) else 5)

    np.testing.assert_array_equal(client.grad(loss)(np.ones((2, 2))), np.full((2, 2), 2))


def test_a_decomposition_without_a_derivative_is_not_the_handlers_error(client):
    loss = falling_back(lambda a: np.linalg.eigh(a)[1][0, 0], np.linalg.LinAlgError)
    with pytest.raises(gradwire.NotDifferentiableError, match="repeated values"):
        client.grad(loss)(np.eye(2))


def test_a_decomposition_that_does_not_converge_is_the_handlers_error(client, monkeypatch):
    """No matrix is known to fail, so NumPy is made to, for the server in this process."""
    eigh, a = np.linalg.eigh, np.ones((40, 40))

    def failing(matrix, *rest):
        if matrix[..., 1, 0].any():
            raise np.linalg.LinAlgError
        return eigh(matrix, *rest)

    monkeypatch.setattr(np.linalg, "eigh", failing)
    loss = falling_back(lambda a: eigh(a)[0], np.linalg.LinAlgError)
    np.testing.assert_array_equal(client.grad(loss)(a), 3 * a)
