"""In JAX: the 8 orthogonal directions that keep most of the digits' variance, with QR's gradient from a server."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import gradwire.jax
import gradwire_server

covariance = jnp.cov(load_digits().data.T)
covariance /= jnp.trace(covariance)

with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
    ops = gradwire.jax.Ops(client)

    def variance_kept(weights: jax.Array) -> jax.Array:
        q, _ = ops.qr(weights)
        return jnp.trace(q.T @ covariance @ q)

    def step(weights: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        kept, gradient = jax.value_and_grad(variance_kept)(weights)
        return weights + 2.5 * gradient, kept

    start = jax.random.orthogonal(jax.random.key(0), 64)[:, :8]
    _, curve = jax.lax.scan(step, start, length=500)
    # JAX computes in the background, so the client must stay open until the result has been read.
    print(f"variance kept  {float(curve[-1]):.3%}")

print(f"optimum        {float(jnp.linalg.eigvalsh(covariance)[-8:].sum()):.3%}")
