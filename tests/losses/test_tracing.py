"""`value_and_grad` and `grad` as their caller sees them."""

import asyncio
import pickle

import numpy as np
import pytest

import gradwire
from tests.support import wire

X = np.array([[2.0, 1], [1, 3]])


def squares(x, y=1.0):
    return np.sum(x**2 * y)


def test_the_three_forms_and_the_shapes_of_their_results(client):
    both, only = client.value_and_grad(squares), client.grad(squares, argnums=(-1, 0, 1))
    for value, dx in both(X), both.future(X).result(), asyncio.run(both.aio(X)), pickle.loads(pickle.dumps(both))(X):
        assert (type(value), value, dx.tolist(), dx.flags.writeable) == (np.float64, 15, (2 * X).tolist(), True)
    dy, dx, again = only(X.astype("f").tolist(), 3.0)
    assert (type(dy), dy, again, dx.tolist()) == (np.float64, 15, 15, (6 * X).tolist())
    assert [type(each) for each in client.grad(squares, (0,))(np.array(2.0))] == [np.ndarray]
    assert both(X, y=X)[0] == np.sum(X**3)


def test_a_loss_need_not_use_its_argument_and_may_get_one_array_twice(client):
    value, (dx, dy) = client.value_and_grad(lambda x, y: 2.5, (0, 1))(X, 1j)
    assert (value, dx.any(), dx.shape, dy) == (2.5, False, (2, 2), 0)
    np.testing.assert_array_equal(client.grad(lambda x, y: np.sum(x * y * X))(X, X), X * X)


def test_values_from_outside_are_read_afresh_and_other_arguments_may_steer(client):
    outside = {"scale": 2.0, "weights": np.ones(2)}

    def loss(x, times, mode):
        total = 0
        for _ in range(times if mode == "repeat" else 1):
            total += outside["scale"] * (outside["weights"] @ x)
        return total

    gradient = client.grad(loss)
    assert gradient(X[0], 3, "repeat").tolist() == [6, 6]
    outside["scale"], outside["weights"][0] = 5.0, -1
    assert gradient(X[0], 3, "once").tolist() == [-5, 5]


def test_an_array_is_read_when_it_is_used_and_sent_once_unless_it_changes(client):
    scratch = np.ones(2)

    def loss(x):
        first = scratch @ x + scratch @ x
        scratch[:] = 10
        return first + scratch @ x

    assert len(wire.traced_call(loss, X[0]).value_and_grad.inputs) == 3
    scratch[:], x = 1, X[0].copy()
    future = client.value_and_grad(loss).future(x)
    scratch[:] = x[:] = 0
    assert future.result()[0] == 36


def test_an_identity_is_not_sent_as_its_cells():
    def loss(x):
        return np.linalg.slogdet(np.eye(2000, like=x) + np.ones((2000, 2000), like=x) * x)[1]

    assert wire.traced_call(loss, 1.0).ByteSize() < 1000


@pytest.mark.parametrize(
    ("loss", "arguments", "argnums", "words"),
    [
        (lambda x: x, [X], 0, r"returned an array of shape \(2, 2\) .*expected a real floating-point scalar"),
        (lambda x: x.sum() * 1j, [X], 0, "dtype complex128; expected a real"),
        (lambda x: (x.sum(), 1), [X], 0, "returned tuple"),
        (np.sum, [[1, 2]], 0, "argument 0 has dtype int64, which has no gradient; cast it"),
        (np.sum, [X.view(np.matrix)], 0, "argument 0 is an np.matrix"),
        (np.sum, [X], 1, r"argnums is \(1,\), but 1 arguments are positional"),
        (
            lambda x: x + np.ones(3),
            [X],
            0,
            r"add: shapes \(2, 2\) and \(3,\) do not broadcast together\n  at .*np.ones\(3\)",
        ),
        (lambda x: x @ np.ones(3), [X], 0, r"matmul: shapes \(2, 2\) and \(3,\) do not match\n  at "),
        (lambda x: np.linalg.inv(x[:1]), [X], 0, r"inverse: a has shape \(1, 2\); expected square"),
    ],
)
def test_bad_arguments_and_shapes(client, loss, arguments, argnums, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=words):
        client.value_and_grad(loss, argnums).future(*arguments).result()


def test_a_clients_method_cannot_be_traced_and_a_tracer_cannot_be_kept(client):
    kept = []
    client.grad(lambda x: kept.append(x) or x)(1.0)
    for loss in client.grad(np.sin), lambda x: client.grad(lambda y: x * y)(1.0), lambda x: x * kept[0]:
        with pytest.raises(gradwire.UnsupportedError, match="a traced value"):
            client.grad(loss)(1.0)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x: np.linalg.cholesky(-x).sum(), r"step 3 \(cholesky\): matrix \[0\] is not positive definite"),
        (lambda x: np.linalg.inv(x).sum(), r"step 1 \(inverse\): matrix \[1\] is singular: pivot 0"),
        (lambda x: np.linalg.solve(x[1], X).sum(), r"step 3 \(solve\): the matrix is singular"),
        (lambda x: gradwire.functions.solve_triangular(x, x).sum(), r"step 1 \(solve_triangular\): matrix \[1\]"),
        (lambda x: np.linalg.slogdet(x)[1].sum(), r"step 1 \(slogdet\): matrix \[1\] is singular"),
        (lambda x: np.linalg.qr(x).Q.sum(), r"step 1 \(qr\): matrix \[1\] has no derivative"),
    ],
)
def test_an_error_on_the_server_names_the_step_and_the_line(target, loss, words):
    line = loss.__code__.co_firstlineno
    with pytest.raises(gradwire.NotDifferentiableError, match=rf"{words}.*\n  at .*test_tracing.py, line {line}: "):
        target.client.grad(loss)(np.stack([X, 0 * X]))
