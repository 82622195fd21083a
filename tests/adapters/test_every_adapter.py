"""What all three adapters promise: the hard cases, errors, and the fallback."""

import concurrent.futures
import functools
import pickle
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import gradwire
from tests.support.clients import Recording
from tests.support.servers import Gate, Watched, serving, unused_address, wait_until

inf = np.inf
A = np.array([[2.0, 1], [1, 3]])
INVERSE_GRADIENT = -np.linalg.inv(A).T @ np.ones((2, 2)) @ np.linalg.inv(A).T


def gradient(framework, ops, name, x, cotangents, **options):
    function = functools.partial(framework.forward, ops, name, **options)
    return framework.vjp(function, x, [g if g is None else np.asarray(g, x.real.dtype) for g in cotangents])[1]


def inverse_gradient(framework, ops):
    return gradient(framework, ops, "inv", A, [np.ones((2, 2))])


@pytest.mark.parametrize(
    ("name", "dtype", "x", "right"),
    [
        ("prod", "d", [2, 0, 3], [0, 6, 0]),
        ("prod", "f", [1e30, 1e30, 0, 0], [0, 0, 0, 0]),
        ("prod", "f", [1e25] * 4 + [1e-25] * 4, [1e-25] * 4 + [1e25] * 4),
        ("frobenius_norm", "f", [3e20, 4e20], [0.6, 0.8]),
        ("frobenius_norm", "f", [3e-30, 4e-30], [0.6, 0.8]),
        ("frobenius_norm", "D", [3j, 4], [0.6j, 0.8]),
        ("logsumexp", "d", [-inf, -inf], [0, 0]),
        ("logsumexp", "f", [-1e9] * 4, [0.25] * 4),
        ("max", "f", [1, 3, 3], [0, 0.5, 0.5]),
        ("min", "f", [1, 1, 3], [0.5, 0.5, 0]),
    ],
)
def test_reductions_that_the_frameworks_get_wrong(framework, client, name, dtype, x, right):
    dx = gradient(framework, framework.Ops(client), name, np.array(x, dtype), [1])
    np.testing.assert_allclose(dx, right, rtol=1e-6)


def test_det_of_a_singular_matrix(framework, client):
    dx = gradient(framework, framework.Ops(client), "det", np.diag([0.0, 1, 2, 3]), [1])
    np.testing.assert_array_equal(dx, np.diag([6, 0, 0, 0]))


def test_amax_over_two_axes_of_five(framework, client):
    x, g = np.random.default_rng(0).permutation(720).reshape(2, 3, 4, 5, 6) * 1.0, np.arange(48.0).reshape(2, 4, 6)
    right = np.where(x == x.max((1, 3), keepdims=True), g[:, None, :, None, :], 0)
    np.testing.assert_array_equal(gradient(framework, framework.Ops(client), "amax", x, [g], axis=(1, 3)), right)


@pytest.mark.parametrize(
    ("x", "right"),
    [
        ([[1.0, 2], [2, 4]], [[1.699, -1.342], [-1.968, -0.447]]),
        ([[3.0, 0, 1], [4, 0, 2]], [[0.008, -1.4, -1.4], [-1.256, -0.2, -0.2]]),
    ],
)
def test_qr_with_a_last_pivot_of_zero(framework, client, x, right):
    x = np.array(x)
    dx = gradient(framework, framework.Ops(client), "qr", x, [np.ones((2, 2)), np.ones_like(x)])
    np.testing.assert_allclose(dx, right, atol=5e-4)


def test_complete_qr_with_a_loss_on_the_complement(framework, client):
    ops, weights = framework.Ops(client), np.arange(9.0).reshape(3, 3)

    def projection(x):
        complement = ops.qr(x, "complete")[0][:, 2:]
        return complement @ complement.T

    dx = framework.vjp(projection, np.eye(3, 2), [weights])[1]
    np.testing.assert_allclose(dx, [[0, 0], [0, 0], [-8, -12]], atol=1e-12)


@pytest.mark.parametrize("fallback", [None, "local"])
def test_a_servers_error_reaches_the_user(framework, client, fallback):
    with pytest.raises(Exception, match=r"qr_grad: the matrix has no derivative: pivot 0, r\[0, 0\], is zero"):
        gradient(framework, framework.Ops(client, fallback), "qr", np.zeros((3, 2)), [np.ones((3, 2)), None])


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("sum", {"axis": 2}, "sum: axis 2 is out of range"),
        ("amax", {"axis": (0, -2)}, "amax: axis -2 is a duplicate"),
        ("mean", {"axis": 0.5}, "mean: axis is 0.5"),
        ("fill_diagonal", {"batch_dims": 1}, r"fill_diagonal: x has shape \(2, 2\); expected at least 2"),
    ],
)
def test_a_bad_parameter_is_refused_in_the_forward_pass(framework, client, name, options, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=f"^{words}"):
        gradient(framework, framework.Ops(client), name, A, [1], **options)


def test_a_fill_value_gets_its_gradient_too(framework, client):
    ops = framework.Ops(client)
    dx = framework.vjp(lambda x: ops.fill_diagonal(x, 10 * x[0, 1]), A, [np.array([[1.0, 2], [3, 4]])])[1]
    np.testing.assert_array_equal(dx, [[0, 52], [3, 0]])


def test_a_wider_sum_gives_a_gradient_of_the_inputs_dtype(framework, client):
    ops = framework.Ops(client)
    (out,), dx = framework.vjp(lambda x: ops.mean(x, dtype=framework.double), A.astype("f"), [np.array(1.0)])
    assert (out.dtype, dx.dtype) == (np.float64, np.float32)
    np.testing.assert_array_equal(dx, np.full((2, 2), 0.25))


def test_settings_are_checked_and_pickle(framework, client):
    with pytest.raises(gradwire.InvalidArgumentError, match="fallback is 'cpu'; expected None or 'local'"):
        framework.Ops(client, fallback="cpu")
    with pytest.raises(gradwire.InvalidArgumentError, match=r"expected a gradwire\.Client"):
        framework.Ops("localhost:50051")
    ops = pickle.loads(pickle.dumps(framework.Ops(client, "local")))
    np.testing.assert_allclose(inverse_gradient(framework, ops), INVERSE_GRADIENT)


def test_an_unreachable_server_is_an_error_by_default(framework):
    with (
        gradwire.Client(unused_address(), connect_timeout=0.2) as client,
        pytest.raises(Exception, match="no server at"),
    ):
        inverse_gradient(framework, framework.Ops(client))


@pytest.mark.slow
def test_the_fallback_lasts_as_long_as_the_outage_and_warns_once(framework, cpu_backend):
    address, backend = unused_address(), Watched(cpu_backend)

    def step():
        """Whether the server did the work."""
        before = len(backend.seen)
        np.testing.assert_allclose(inverse_gradient(framework, framework.Ops(client, "local")), INVERSE_GRADIENT)
        return len(backend.seen) > before

    with Recording(address, connect_timeout=0.5) as client, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # before any server has answered, and after one has
            start, sent = time.monotonic(), len(client.sent)
            assert not step()
            assert time.monotonic() - start >= 0.5
            assert not step()
            assert len(client.sent) == sent + 1  # only the first step waited
            with serving(backend, listen=address):
                wait_until(step)
    assert [str(each.message) for each in caught if "gradwire" in str(each.message)] == [
        f"gradwire: no server at {address} is reachable, so the framework's own gradients are used until one is back"
    ]


@pytest.mark.filterwarnings("ignore:gradwire. no server")
@pytest.mark.parametrize(
    ("name", "options", "cotangents"),
    [
        ("qr", {}, [A, None]),
        ("qr", {}, [None, A]),
        ("qr", {"mode": "r"}, [A]),
        ("lu_unpack", {}, [None, A]),
        ("logsumexp", {"axis": 1}, [A[0]]),
        ("fill_diagonal", {"offset": 1}, [A]),
    ],
)
def test_the_fallback_gives_what_the_server_would(framework, client, name, options, cotangents):
    with gradwire.Client(unused_address(), connect_timeout=0.05) as unreachable:
        dx = gradient(framework, framework.Ops(unreachable, "local"), name, A, cotangents, **options)
    np.testing.assert_allclose(
        dx, gradient(framework, framework.Ops(client), name, A, cotangents, **options), atol=1e-14
    )


def test_a_slow_server_is_no_outage(framework, cpu_backend):
    gate = Gate()
    with (
        serving(Watched(cpu_backend, gate)) as server,
        gradwire.Client(server.address, connect_timeout=0.3) as client,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        pool.submit(lambda: (gate.reached.wait(60), time.sleep(0.7), gate.open()))
        with warnings.catch_warnings(action="error"):
            dx = gradient(framework, framework.Ops(client, "local"), "logsumexp", np.full(2, -inf), [1])
    np.testing.assert_array_equal(dx, [0, 0])  # the framework's would be NaN


def test_a_closed_client_is_no_outage(framework, client):
    client.close()
    with pytest.raises(Exception, match="is closed"):
        inverse_gradient(framework, framework.Ops(client, "local"))


@pytest.mark.parametrize("name", ["torch", "jax", "paddle"])
@pytest.mark.slow
def test_a_missing_framework_is_named_with_its_extra(name):
    program = f"import sys; sys.modules['{name}'] = None; import gradwire.{name}"
    assert f"gradwire[{name}]" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
