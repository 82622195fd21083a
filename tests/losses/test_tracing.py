"""`value_and_grad` and `grad` as their caller sees them."""

import asyncio
import itertools
import math
import pickle
import re

import numpy as np
import pytest
import scipy.linalg

import gradwire
from gradwire._trace.trace import Trace
from gradwire._trace.tracer import Tracer
from gradwire_graph import reference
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


@pytest.mark.parametrize("shape", [(4, 1, 3), (2, 0, 5)])
def test_every_kind_of_index_picks_what_numpy_picks(shape):
    x = np.arange(math.prod(shape), dtype=float).reshape(shape)
    parts = [0, np.int8(-1), np.array(1), None, ..., *np.s_[:, ::-1, 1:, 9:, -9::-1, ::-2, 2:0:-1, :1:5]]
    for index in [*parts, *itertools.product(parts, repeat=2), *itertools.product(parts[3:8], repeat=3)]:
        trace = Trace("a test", lambda steps: None)
        with trace.active():
            traced = Tracer(trace.input(gradwire.Spec(shape, x.dtype), x))
            try:
                right = x[index]
            except IndexError as error:
                with pytest.raises(IndexError, match=re.escape(str(error))):
                    traced[index]
            else:
                (got,) = reference.evaluate(trace.graph.finish([traced[index]._node]), [x])
                np.testing.assert_array_equal(got, right, strict=True)


def add_in_place(x):
    x += 1


def add_to_an_array_of_no_dimensions(x):
    (_ := np.zeros((), like=x)).__iadd__(x.sum())


def assign(x):
    x[0] = 1


def store(x):
    np.zeros(2)[0] = x[0, 0]


def add_to_plain(x):
    (_ := np.zeros((2, 2))).__iadd__(x)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x: np.sort(x), "np.sort is not supported; write it with the functions in docs"),
        (lambda x: np.linalg.eigh(x), "np.linalg.eigh is not supported"),
        (lambda x: np.einsum("ii", x), r"np.einsum is not supported; write it with @"),
        (lambda x: np.arctan(x), "np.arctan is not supported"),
        (lambda x: x // 2, "np.floor_divide is not supported"),
        (lambda x: x.cumsum(), "the method cumsum is not supported"),
        (lambda x: np.add.reduce(x), "np.add.reduce is not supported"),
        (lambda x: np.sum(x, where=x > 0), "np.sum is not supported with these arguments .*'where'"),
        (lambda x: np.linalg.norm(x, 2), "the norm of order 2 over 2 axes is not supported"),
        (lambda x: np.fill_diagonal(x, 0), "use gradwire.functions.fill_diagonal"),
        (lambda x: x[x > 0], r"for a mask use np.where"),
        (lambda x: x[[0, 1]], r"an index may only hold integers"),
        (add_in_place, r"changed in place, as \+= does; build a new array"),
        (add_to_an_array_of_no_dimensions, "changed in place"),
        (assign, "changed in place; build a new array"),
        (add_to_plain, "changed in place"),
        (lambda x: np.exp(x, out=x), "changed in place"),
        (lambda x: 1.0 if x.sum() > 0 else 0.0, "a branch cannot depend on a traced value; use np.where"),
        (lambda x: max(x[0, 0], 0), "a branch cannot"),
        (lambda x: math.exp(x[0, 0]), "cannot become a Python number.*use np.exp"),
        (lambda x: x.sum().item(), "cannot become a Python number"),
        (store, "stored in a plain array"),
        (lambda x: np.array([x[0, 0], 1]), "cannot become a plain array; use np.stack"),
        (lambda x: X.dot(x), r"a @ b for a.dot\(b\)"),
        (lambda x: scipy.linalg.inv(x), "gradwire.functions for SciPy's"),
    ],
)
def test_what_cannot_be_traced_says_where_and_how_to_write_it(client, loss, words):
    line = loss.__code__.co_firstlineno + (loss.__name__ != "<lambda>")
    with pytest.raises(gradwire.UnsupportedError, match=rf"{words}.*\n  at .*test_tracing.py, line {line}: "):
        client.grad(loss)(X)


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
        (lambda x: np.linalg.cholesky(-x).sum(), r"step 2 \(cholesky\): matrix \[0\] is not positive definite"),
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
