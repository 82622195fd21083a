"""The last release's client against this tree's server.

`scripts/check-release` copies this file beside that release and runs it there, so every import below is the release's.
"""

import asyncio
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import gradwire
from gradwire import functions
from gradwire._transport import rpc
from gradwire_proto import dtypes
from gradwire_proto.v1 import service_pb2
from tests.support.oracle import Problem, assert_close
from tests.support.programs import FUNCTIONS, RandomProgram
from tests.support.samples import REDUCERS
from tests.support.table import TABLE, each_sample


@pytest.fixture(scope="module")
def client():
    with gradwire.Client(os.environ["SERVER_ADDRESS"]) as client:
        yield client


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_nothing_but_the_release_is_imported(client):
    client.describe()
    ours = [module for name, module in sys.modules.items() if name.startswith(("gradwire", "tests.support."))]
    # `gradwire.numpy.random` is NumPy's own module, and some others have no file.
    files = [each.__file__ for each in ours if hasattr(each, "__file__") and not each.__name__.startswith("numpy")]
    assert gradwire.__file__ in files
    assert [file for file in files if not Path(file).resolve().is_relative_to(Path(__file__).resolve().parent)] == []


def test_describe(client):
    about = client.describe()
    assert about.device == "cpu"
    assert about.version
    assert about.device_name
    assert set(about.ops) >= set(TABLE)
    assert set(about.reductions) >= set(REDUCERS)
    for op, sample in each_sample():
        offered = about.reductions[sample.op[0]] if op == "reduce_grad" else about.ops[op]
        assert set(offered) >= {dtype.name for dtype in sample.dtypes}
    assert set(about.limits) == set(service_pb2.Limits.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("op", TABLE)
def test_every_gradient_in_every_dtype(client, op):
    for sample in TABLE[op].samples:
        for dtype in sample.dtypes:
            problem = Problem(sample, dtype)
            dx = getattr(client, op)(**problem.arguments())
            if sample.torch_backward:
                assert_close(dx, problem.by_torch(), dtype)
            elif dtype == dtypes.FLOAT64:
                direction = problem.random_direction()
                tolerance = 1e-7 * max(np.linalg.norm(dx), 1)
                assert np.vdot(dx, direction) == pytest.approx(problem.slope(direction), abs=tolerance)


@pytest.mark.parametrize("op", TABLE)
def test_bad_input_is_the_same_error(client, op):
    for bad in TABLE[op].bad:
        with pytest.raises(bad.error, match=f"^{op}: .*{bad.words}"):
            getattr(client, op)(**bad.arguments)


def test_futures_and_asyncio(client):
    async def awaited():
        return await client.inverse_grad.aio(3 * eye, eye)

    eye = np.eye(4)
    futures = [client.inverse_grad.future(k * eye, eye) for k in range(50)]
    np.testing.assert_array_equal([each.result() for each in futures], [-k * k * eye for k in range(50)])
    np.testing.assert_array_equal(asyncio.run(awaited()), -9 * eye)


def check_loss(client, program):
    value, gradients = client.value_and_grad(program.by_numpy, (0, 1))(*program.arguments)
    assert value == pytest.approx(program.by_numpy(*program.arguments), rel=1e-10)
    for gradient, right in zip(gradients, program.by_torch(), strict=True):
        np.testing.assert_allclose(gradient, right, rtol=0, atol=1e-9 * max(np.abs(right).max(), 1), strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_of_a_loss(client, name):
    check_loss(client, RandomProgram(0, [name], "d"))


@pytest.mark.parametrize("seed", range(10))
def test_losses_of_several_functions(client, seed):
    check_loss(client, RandomProgram(seed))


def test_transforms(client):
    def unrolled(w):
        return gradwire.scan(lambda total, x: (total + np.sum((w * x) ** 3), None), 0.0, np.arange(3.0))[0]

    w = np.array([1.0, 2.0])
    np.testing.assert_allclose(client.hessian(unrolled)(w), np.diag(54 * w))
    np.testing.assert_allclose(client.jacobian(np.sin)(w), np.diag(np.cos(w)))
    np.testing.assert_allclose(client.function(gradwire.vmap(gradwire.grad(np.tanh)))(w), np.cosh(w) ** -2)


def test_a_custom_derivative(client):
    double = gradwire.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, x), lambda x, g: (x * g,))
    assert client.value_and_grad(double)(3.0) == (6, 3)


@pytest.mark.parametrize("method", ["grad", "jacobian"])
def test_guards_and_their_warning(method):
    client = gradwire.Client(os.environ["SERVER_ADDRESS"])  # of its own, since a client warns of a line only once
    derivative = getattr(client, method)
    guarded = derivative(lambda x: np.sum(np.where(x > 1, np.sqrt(x - 1), 3 * x)))
    for _ in range(2):  # the second call asks for guards at once
        np.testing.assert_array_equal(guarded(np.array([0.5, 5])), [3, 0.25])
    with pytest.warns(gradwire.NonFiniteGradientWarning, match=r"\(sqrt\)"):
        assert derivative(lambda x: np.sqrt(x))(0.0) == np.inf


@pytest.mark.parametrize("dtype", dtypes.INEXACT)
def test_a_loss_in_every_dtype(client, dtype):
    w = np.arange(4).astype(dtype)
    value, gradient = client.value_and_grad(lambda w: np.sum(w * w).real)(w)
    assert (value, value.dtype) == (14, w.real.dtype)
    np.testing.assert_array_equal(gradient, np.arange(0, 8, 2).astype(dtype), strict=True)


@pytest.mark.parametrize("rows", [10, rpc.MAX_INLINE_BYTES // 8], ids=["small", "chunked"])
def test_held_arrays(client, rng, rows):
    x, step = rng.standard_normal((rows, 3)), client.grad(lambda w, x: np.sum((x @ w) ** 2))
    with client.hold(x) as held:
        for w in rng.standard_normal((3, 3)):
            np.testing.assert_allclose(step(w, held), 2 * x.T @ (x @ w), rtol=1e-9)
        np.testing.assert_array_equal(client.reduce_grad("max", held, 1.0), x == x.max())


def test_chunks_both_ways(client, rng):
    x = rng.standard_normal((1000, 1000))
    assert x.nbytes > rpc.MAX_INLINE_BYTES
    np.testing.assert_array_equal(client.fill_diagonal_grad(x), np.where(np.eye(1000), 0, x))
    value, gradient = client.value_and_grad(lambda x: np.sum(x * x))(x)
    assert value == pytest.approx(np.sum(x * x), rel=1e-10)
    np.testing.assert_array_equal(gradient, 2 * x)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda a: np.linalg.inv(a).sum(), r"step 1 \(inverse\): the matrix is singular"),
        (lambda a: np.linalg.cholesky(-a).sum(), r"step 3 \(cholesky\): the matrix is not positive definite"),
        (lambda a: np.linalg.solve(-a, a * a).sum(), r"step 3 \(solve\): the matrix is singular"),
        (lambda a: functions.solve_triangular(a, a).sum(), r"step 1 \(solve_triangular\): the matrix is singular"),
        (lambda a: np.linalg.slogdet(a)[1], r"step 1 \(slogdet\): the matrix is singular"),
        (lambda a: np.linalg.qr(a).Q.sum(), r"step 1 \(qr\): the matrix has no derivative"),
    ],
)
def test_an_error_in_a_loss_names_its_step_and_line(client, loss, words):
    with pytest.raises(gradwire.NotDifferentiableError, match=words) as caught:
        client.grad(loss)(np.zeros((3, 3)))
    assert f"checks.py, line {loss.__code__.co_firstlineno}:" in str(caught.value)
