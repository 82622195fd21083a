"""`gradwire.jax.Ops` under JAX's transformations."""

import functools
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest

import gradwire
import gradwire.jax
from tests.support.frameworks import FRAMEWORKS
from tests.support.servers import unused_address

JAX = FRAMEWORKS["jax"]
OPS = [("qr", {}), ("fill_diagonal", {"offset": 1}), ("prod", {"axis": -1})]
# Every case is compiled, so `make test` takes only the op with two results.
each_op = pytest.mark.parametrize(
    ("name", "options"), [OPS[0], *[pytest.param(*op, marks=pytest.mark.slow) for op in OPS[1:]]], ids=str
)


@pytest.fixture
def ops(client):
    with jax.enable_x64():
        yield gradwire.jax.Ops(client)


def matrices(*batch, n=3):
    return np.random.default_rng(0).standard_normal((*batch, n, n)) + 2 * n * np.eye(n)


def ours_and_own(ops, name, options):
    """Each gives one flat array."""

    def flat(function, x):
        return jnp.concatenate([out.ravel() for out in jax.tree.leaves(function(x, **options))])

    functions = functools.partial(JAX.forward, ops, name), functools.partial(JAX.own, name)
    return [functools.partial(flat, function) for function in functions]


def loss_of(function):
    return lambda x: jnp.sin(function(x) / 100).sum().real


def scanned(f):
    return lambda xs: jax.lax.scan(lambda total, x: (total + loss_of(f)(x + total), None), 0.0, xs)[0]


# Each with the number of calls that it takes.
TRANSFORMS = {
    "grad": (lambda f: jax.grad(loss_of(f))(matrices()), 1),
    "complex grad": (lambda f: jax.jit(jax.grad(loss_of(f)))(matrices() + 1j * matrices().T), 1),
    "grad of jit": (lambda f: jax.grad(jax.jit(loss_of(f)))(matrices()), 1),
    "jacrev": (lambda f: jax.jacrev(f)(matrices()), 1),
    "vmap of grad": (lambda f: jax.jit(jax.vmap(jax.grad(loss_of(f)), 1))(matrices(5).swapaxes(0, 1)), 1),
    "grad of vmap": (lambda f: jax.jit(jax.grad(loss_of(jax.vmap(f))))(matrices(5)), 1),
    "nested": (lambda f: jax.jit(jax.vmap(jax.vmap(jax.jacrev(f))))(matrices(2, 4)), 1),
    "checkpoint": (lambda f: jax.jit(jax.grad(jax.checkpoint(loss_of(f))))(matrices()), 1),
    "scan": (lambda f: jax.grad(scanned(f))(matrices(4)), 4),
}


@each_op
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.slow
def test_a_transform_is_right_and_batches_its_calls(client, ops, name, options, transform):
    run, calls = TRANSFORMS[transform]
    np.testing.assert_allclose(*map(run, ours_and_own(ops, name, options)), rtol=1e-9, atol=1e-15, strict=True)
    assert len(client.sent) == calls


@pytest.mark.filterwarnings("ignore:gradwire. no server")
@pytest.mark.parametrize("transform", ["grad", "jacrev", "vmap of grad", "scan"])
@pytest.mark.slow
def test_the_fallback_works_under_transforms(transform):
    with gradwire.Client(unused_address(), connect_timeout=0.05) as client, jax.enable_x64():
        ours, own = map(TRANSFORMS[transform][0], ours_and_own(gradwire.jax.Ops(client, "local"), "inv", {}))
    np.testing.assert_allclose(ours, own, rtol=1e-9)


@each_op
@pytest.mark.parametrize(
    "higher",
    [
        jax.hessian,
        jax.jacfwd,
        pytest.param(lambda f: jax.jacrev(jax.grad(f)), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jit(jax.jacrev(jax.jit(jax.grad(f)))), marks=pytest.mark.slow),
        pytest.param(lambda f: lambda x: jax.linearize(f, x)[1](x), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jacfwd(jax.jacfwd(f)), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jacrev(jax.jacfwd(f)), marks=pytest.mark.slow),
    ],
)
def test_second_derivatives_and_forward_mode(ops, name, options, higher):
    ours, own = [jax.jit(higher(loss_of(each)))(matrices()) for each in ours_and_own(ops, name, options)]
    np.testing.assert_allclose(ours, own, rtol=1e-9, atol=1e-12)


def test_outside_jit_an_error_keeps_its_type(ops):
    with pytest.raises(gradwire.NotDifferentiableError, match="pivot 0"):
        jax.grad(lambda x: ops.qr(x).Q.sum())(np.zeros((2, 2)))


def test_a_large_double_keeps_its_precision_on_the_callbacks_thread(ops):
    ours, own = [jax.jit(jax.grad(loss_of(f)))(matrices(n=600)) for f in (ops.inv, jnp.linalg.inv)]
    np.testing.assert_allclose(ours, own, rtol=0, atol=1e-12 * np.abs(own).max())


def test_the_maximum_of_many_float16_ties(ops):
    dx = jax.grad(ops.max)(np.ones(70_000, np.float16))
    np.testing.assert_array_equal(dx, np.full(70_000, 1 / 70_000, np.float16), strict=True)


def test_results_and_arguments_follow_jax(client, ops):
    x = matrices()[::-1]
    assert ops.qr(x)._fields == jnp.linalg.qr(x)._fields
    for ours, own in [
        (ops.qr(x, mode="r"), jnp.linalg.qr(x, mode="r")),
        *zip(ops.lu_unpack(*jax.scipy.linalg.lu_factor(x[[1, 0, 2]])), jax.scipy.linalg.lu(x[[1, 0, 2]]), strict=True),
        (ops.solve(x, np.arange(3)), jnp.linalg.solve(x, np.arange(3))),
        (ops.solve_triangular(x, x[0], "T", True, True), jax.scipy.linalg.solve_triangular(x, x[0], "T", True, True)),
        (ops.cholesky(x @ x.T, upper=True), jnp.linalg.cholesky(x @ x.T, upper=True)),
        (ops.sum(x, axis=()), x),
        (ops.sum(x > 0), jnp.sum(x > 0)),
        (ops.inv(np.eye(2, dtype=int)), np.eye(2)),
        (ops.fill_diagonal(x, np.array([8, 9])), jnp.fill_diagonal(x, np.array([8.0, 9]), inplace=False)),
    ]:
        np.testing.assert_array_equal(ours, own, strict=True)
    assert not client.sent


@pytest.mark.slow
def test_sharded_arrays(address):
    program = f"""
        import jax, numpy as np, gradwire.jax
        from jax.sharding import AxisType, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 2)
        x = np.random.default_rng(0).standard_normal((2, 4, 4)).astype("f")
        right = jax.nn.softmax(x, 1)
        for fallback in None, "local":
            ops = gradwire.jax.Ops(gradwire.Client({address!r}), fallback)
            gradient = jax.grad(lambda x: ops.logsumexp(x, 1).sum())
            auto, explicit = [jax.make_mesh((2,), ("d",), (kind,)) for kind in (AxisType.Auto, AxisType.Explicit)]
            mapped = jax.jit(jax.shard_map(gradient, mesh=auto, in_specs=P("d"), out_specs=P("d")))
            np.testing.assert_allclose(mapped(x), right, 1e-5)
            with jax.set_mesh(explicit):
                for function in gradient, jax.jit(gradient):
                    np.testing.assert_allclose(function(jax.device_put(x, P("d"))), right, 1e-5)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_single_precision_is_the_default(client):
    dx = jax.jit(jax.grad(gradwire.jax.Ops(client).frobenius_norm))(np.array([3.0, 4.0]))
    np.testing.assert_allclose(dx, np.array([0.6, 0.8], np.float32), strict=True, rtol=1e-6)
