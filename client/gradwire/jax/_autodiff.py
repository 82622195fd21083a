"""Gives a JAX function the server's derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradwire._adapters.backward import Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire.jax._linear import linear, typed_as
from gradwire.jax._remote import call_server, gradients_from, spec_of

Forward = Callable[..., Sequence[jax.Array]]


def apply(remote: Remote, rule: Rule, forward: Forward, *inputs: jax.Array) -> tuple[jax.Array, ...]:
    """The outputs of `forward(*inputs)`."""

    def outputs_of(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(forward(*inputs))

    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in inputs):
        return outputs_of(*inputs)
    backward, function = Backward(remote, rule, tuple(map(spec_of, inputs))), jax.custom_jvp(outputs_of)

    @function.defjvp
    def _(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
        outputs = function(*primals)
        kept, specs = rule.keep(primals, outputs), [*map(spec_of, outputs)]
        count = len(kept)  # after those come the inputs, if JAX may have to stand in for the server

        def pushed(residuals: list[jax.Array], changes: list[jax.Array]) -> Any:
            program = backward.transposed([*map(spec_of, residuals[:count])], specs)
            answer = call_server(program, residuals[:count] + changes)
            return _or_local(remote, *answer, lambda: jax.jvp(outputs_of, residuals[count:], changes)[1])

        def pulled(residuals: list[jax.Array], cotangents: list[Any]) -> Any:
            def local() -> Any:
                values, pull_back = jax.vjp(outputs_of, *residuals[count:])
                return pull_back(
                    tuple(jnp.zeros_like(y) if g is None else g for y, g in zip(values, cotangents, strict=True))
                )

            return _or_local(remote, *gradients_from(backward.of(cotangents), residuals[:count], cotangents), local)

        return outputs, tuple(linear(pushed, pulled, outputs, [*kept, *(primals if remote.fallback else ())], tangents))

    return function(*inputs)


def _or_local(remote: Remote, served: Any, results: list[jax.Array], local: Callable[[], Sequence[jax.Array]]) -> Any:
    if remote.fallback and isinstance(served, jax.core.Tracer):
        types = [jax.typeof(x) for x in jax.eval_shape(local)]
        return jax.lax.cond(served, lambda: list(map(typed_as, types, results)), lambda: list(local()))
    return list(local()) if remote.fallback and not served else results
