"""What a gradient method takes and returns."""

import asyncio
import concurrent.futures
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch

import gradwire

Y = np.array([[2.0, 1], [0, 3]])
RIGHT = -Y.T @ Y @ Y.T


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "y",
    [
        Y.tolist(),
        np.asfortranarray(Y),
        Y.astype(">f8"),
        np.repeat(Y, 2, axis=1)[:, ::2],
        Y[::-1].copy()[::-1],
        np.frombuffer(b"." + Y.tobytes(), offset=1).reshape(2, 2),
        torch.from_numpy(Y),
        OnlyDlpack(Y),
    ],
    ids=["list", "fortran", "big-endian", "strided", "reversed", "misaligned", "torch", "dlpack"],
)
def test_any_array_like_in_any_layout(client, y):
    dx = client.inverse_grad(y, y)
    np.testing.assert_array_equal(dx, RIGHT, strict=True)
    assert dx.flags.writeable
    assert dx.flags.aligned
    assert dx.base is None or len(dx.base) == dx.nbytes  # it keeps no message alive


@pytest.mark.parametrize("n", [3, 1000])
def test_changing_an_argument_after_future_or_aio_changes_nothing(client, n):
    g = np.asfortranarray(np.arange(n * n, dtype=">f8").reshape(n, n)) if n == 3 else np.ones((n, n))
    right = g * (1 - np.eye(n))
    futures, coroutine = ([client.fill_diagonal_grad.future(g) for _ in range(10)], client.fill_diagonal_grad.aio(g))
    g[:] = -1
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert all(np.array_equal(dx, right) for dx in [asyncio.run(coroutine), *(each.result() for each in futures)])


@pytest.mark.parametrize("axis", [1, -1, np.int8(1), np.array(1), [1], np.array([1]), range(1, 2)])
def test_an_axis_in_any_form(client, axis):
    dx = client.reduce_grad("mean", gradwire.Spec((2, 4), "bfloat16"), [4.0, 8.0], axis=axis)
    np.testing.assert_array_equal(dx, np.array([[1] * 4, [2] * 4], "bfloat16"), strict=True)


def test_an_offset_may_be_any_integer(client):
    np.testing.assert_array_equal(client.fill_diagonal_grad(Y, offset=-(10**30)), Y)


@pytest.mark.parametrize(
    ("op", "args", "options", "words"),
    [
        ("inverse_grad", ([[1.0], [1, 2]], Y), {}, "out cannot be read as an array"),
        ("inverse_grad", (Y, torch.ones(2, 2, requires_grad=True)), {}, "out_grad cannot be read .*detach"),
        ("inverse_grad", (Y, torch.ones(2, 2, dtype=torch.cdouble).conj().imag), {}, "out_grad .*negative bit"),
        ("inverse_grad", (Y, np.ma.masked_equal(Y, 0)), {}, "out_grad is a masked array"),
        ("inverse_grad", (Y.astype(str), Y), {}, "out has dtype <U32"),
        ("inverse_grad", (Y.astype(object), Y), {}, "out has dtype object"),
        ("inverse_grad", (gradwire.Spec((2, 2), "d"), Y), {}, "out is a Spec"),
        ("reduce_grad", ("median", Y, 1.0), {}, "kind is 'median'; expected one of sum, mean"),
        ("reduce_grad", (Y, "sum", 1.0), {}, "x has dtype <U3"),
        ("reduce_grad", ("sum", Y, 1.0), {"axis": 1.0}, "axis is 1.0; expected an integer"),
        ("reduce_grad", ("sum", Y, 1.0), {"axis": True}, "axis is True; expected an integer"),
        ("reduce_grad", ("sum", Y, 1.0), {"axis": 10**30}, "axis 10* is out of range"),
        ("fill_diagonal_grad", (Y,), {"offset": 0.5}, "offset is 0.5"),
        ("fill_diagonal_grad", (Y,), {"wrap": "no"}, "wrap is 'no'"),
    ],
)
def test_arguments_that_cannot_be_sent_fail_in_every_form_with_no_server(op, args, options, words):
    method = getattr(gradwire.Client("127.0.0.1:1"), op)
    future, coroutine = method.future(*args, **options), method.aio(*args, **options)
    for wait in (lambda: method(*args, **options), future.result, lambda: asyncio.run(coroutine)):
        with pytest.raises(gradwire.InvalidArgumentError, match=f"^{op}: {words}"):
            wait()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gradwire.Spec((2.5,), "f"), "shape is"),
        (lambda: gradwire.Spec((2,), "float33"), "dtype is 'float33'"),
        (lambda: gradwire.Client("http://localhost:1"), "expected 'host:port'"),
        (lambda: gradwire.Client([]), "address is"),
        (lambda: gradwire.Client(timeout=-1), "timeout is -1"),
        (lambda: gradwire.Client(token="é"), "token"),
        (lambda: gradwire.Client(tls=gradwire.TLS(ca="/no/such/file")), "cannot read ca"),
        (lambda: gradwire.TLS(cert=b""), "cert and key"),
    ],
)
def test_bad_settings(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_describe(client):
    server = client.describe()
    assert (server.version, server.device) == (gradwire.__version__, "cpu")
    assert "complex64" in server.ops["qr_grad"]
    assert server.reductions["amax"] == ("float16", "bfloat16", "float32", "float64")
    with pytest.raises(dataclasses.FrozenInstanceError):
        server.device = "cuda:0"


def test_importing_the_client_loads_nothing_heavy():
    program = "import sys, gradwire; print(*{'cupy', 'scipy', 'torch', 'gradwire_server'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"
