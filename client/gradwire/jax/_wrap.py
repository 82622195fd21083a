"""A whole NumPy loss as one op."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from gradwire._adapters.loss import Arguments, Evaluation
from gradwire._client import Client
from gradwire.jax._autodiff import call_server, typed_as
from gradwire_proto.spec import Spec


def wrap(client: Client, fn: Callable[..., Any]) -> Callable[..., jax.Array]:
    """`fn`, a loss for `Client.value_and_grad`, as a differentiable function of JAX arrays.

    The forward pass is the one round trip, and brings the gradients of the arrays that need them.
    """

    def wrapped(*args: Any, **kwargs: Any) -> jax.Array:
        arguments = Arguments(args, kwargs, jax.Array)
        arrays = arguments.tensors(args, kwargs)
        specs, types = tuple(Spec(x.shape, x.dtype) for x in arrays), [jax.typeof(x) for x in arrays]

        def evaluate(wanted: tuple[int, ...], *arrays: jax.Array) -> list[jax.Array]:
            return call_server(Evaluation(client, fn, arguments, specs, wanted), arrays)[1]

        def value_and_residuals(*primals: Any) -> Any:
            wanted = tuple(index for index, primal in enumerate(primals) if primal.perturbed)
            value, *gradients = evaluate(wanted, *[primal.value for primal in primals])
            return value, dict(zip(wanted, gradients, strict=True))

        def scaled(gradients: dict[int, jax.Array], g: Any) -> Any:
            if isinstance(g, SymbolicZero):
                gradients = {}
            # JAX's complex gradients are the conjugates of ours.
            products = {index: (g * jnp.conj(each)).astype(each.dtype) for index, each in gradients.items()}
            return tuple(typed_as(kind, products[i]) if i in products else None for i, kind in enumerate(types))

        function = jax.custom_vjp(lambda *arrays: evaluate((), *arrays)[0])
        function.defvjp(value_and_residuals, scaled, symbolic_zeros=True)
        return function(*arrays)

    return wrapped
