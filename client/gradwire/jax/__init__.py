"""JAX's forward passes, with gradients from a gradwire server.

ops = gradwire.jax.Ops(client)
gradient = jax.jit(jax.grad(lambda w: ops.inv(w).sum()))(w)
"""

from gradwire._adapters.extras import require

require("jax")

from gradwire.jax._ops import Ops
from gradwire.jax._wrap import wrap

__all__ = ["Ops", "wrap"]
