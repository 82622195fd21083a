"""Seeded random nestings of the transforms, against JAX. Every one maps two vectors of three to a vector of three."""

import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradwire

JAX = types.SimpleNamespace(
    **vars(jax) | {"scan": jax.lax.scan, "cond": jax.lax.cond, "stop_gradient": jax.lax.stop_gradient}
)

BASES = [
    lambda xp: lambda x, y: xp.tanh(x * y) + xp.sin(x[::-1]),
    lambda xp: lambda x, y: xp.linalg.solve(xp.outer(x, x) + xp.diag(2 + y**2), y),
    lambda xp: lambda x, y: xp.linalg.cholesky(xp.outer(y, y) + xp.diag(1 + x**2)) @ x,
    lambda xp: lambda x, y: xp.logaddexp(x, y) / xp.linalg.norm(y) + xp.prod(x) * xp.max(y),
    lambda xp: lambda x, y: xp.exp(1j * x * y).real * abs(x + 1j * y),
    lambda xp: lambda x, y: x * xp.linalg.slogdet(xp.outer(x, y) / 9 + xp.diag(2 + x**2))[1],
]


def grad(t, xp, f):
    return t.grad(lambda x, y: xp.sum(xp.sin(f(x, y))), 1)


def jvp(t, xp, f):
    return lambda x, y: t.jvp(lambda x: f(x, y), (x,), (x * y,))[1]


def vjp(t, xp, f):
    return lambda x, y: sum(t.vjp(f, x, y)[1](xp.cos(x)))


def jacobian(t, xp, f):
    return lambda x, y: t.jacobian(f)(x, y) @ y


def hessian(t, xp, f):
    return lambda x, y: x @ t.hessian(lambda y: f(x, y) @ y)(y)


def vmap(t, xp, f):
    return lambda x, y: t.vmap(f, (1, None))(xp.stack([x, -y], 1), y).mean(axis=0)


def scan(t, xp, f):
    def loop(x, y):
        last, rows = t.scan(
            lambda c, row: (xp.tanh(f(c, row)), c * y), x, xp.stack([y, x, x * y, y / 2, x - y]), reverse=True
        )
        return last + rows[1]

    return loop


def cond(t, xp, f):
    return lambda x, y: t.cond(x[0] > y[0], f, lambda x, y: xp.sin(y) * x, x, y)


def checkpoint(t, xp, f):
    return t.checkpoint(f)


def stop_gradient(t, xp, f):
    return lambda x, y: f(x + t.stop_gradient(y * x), y)


DERIVATIVES = {grad: 1, jvp: 1, vjp: 1, jacobian: 1, hessian: 2}


def nesting(seed):
    rng = random.Random(seed)
    while True:
        layers = rng.choices(
            [*DERIVATIVES, vmap, vmap, scan, scan, cond, checkpoint, stop_gradient], k=rng.randint(2, 4)
        )
        if 1 <= sum(DERIVATIVES.get(layer, 0) for layer in layers) <= 3:
            return rng.choice(BASES), layers


@pytest.mark.parametrize("seed", [*range(6), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24)]])
def test_a_nesting_agrees_with_jax(target, seed):
    base, layers = nesting(seed)
    ours, theirs = base(np), base(jnp)
    for layer in layers:
        ours, theirs = layer(gradwire, np, ours), layer(JAX, jnp, theirs)
    x, y = np.random.default_rng(seed).standard_normal((2, 3))
    with jax.enable_x64():
        right = jax.jit(theirs, compiler_options={"xla_backend_optimization_level": 0})(x, y)
    message = " in ".join(layer.__name__ for layer in layers)
    np.testing.assert_allclose(target.client.function(ours)(x, y), right, rtol=1e-9, atol=1e-11, err_msg=message)
