"""Gives a JAX function the server as its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradwire._adapters.backward import Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire.jax._callback import call_back
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec

Forward = Callable[..., Sequence[jax.Array]]


def apply(remote: Remote, rule: Rule, forward: Forward, *inputs: jax.Array) -> tuple[jax.Array, ...]:
    """The outputs of `forward(*inputs)`."""

    def outputs_of(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(forward(*inputs))

    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in inputs):
        return outputs_of(*inputs)
    backward = Backward(remote, rule, tuple(Spec(x.shape, x.dtype) for x in inputs))
    types = [jax.typeof(x) for x in inputs]

    def outputs_and_residuals(*primals: Any) -> Any:
        inputs = [primal.value for primal in primals]
        outputs = outputs_of(*inputs)
        return outputs, (rule.keep(inputs, outputs), inputs if remote.fallback else None)

    def gradients(residuals: Any, cotangents: Sequence[Any]) -> Any:
        kept, inputs = residuals
        # JAX's complex cotangents and gradients are the conjugates of ours.
        arrays = [*kept, *[None if isinstance(g, SymbolicZero) else jnp.conj(g) for g in cotangents]]
        if all(array is None for array in arrays[len(kept) :]):
            return (None,) * len(backward.inputs)
        given = tuple(array is not None for array in arrays)
        served, *results = _gradients.bind(*[a for a in arrays if a is not None], backward=backward, given=given)

        def the_servers() -> Any:
            return tuple(map(_typed_as, types, map(jnp.conj, results)))

        def our_own() -> Any:
            dense = [jnp.zeros(g.shape, g.dtype) if isinstance(g, SymbolicZero) else g for g in cotangents]
            return jax.vjp(outputs_of, *inputs)[1](tuple(dense))

        if remote.fallback and isinstance(served, jax.core.Tracer):
            return jax.lax.cond(served, the_servers, our_own)
        return our_own() if remote.fallback and not served else the_servers()

    function = jax.custom_vjp(outputs_of)
    function.defvjp(outputs_and_residuals, gradients, symbolic_zeros=True)
    return function(*inputs)


def _typed_as(primal_type: Any, gradient: jax.Array) -> jax.Array:
    """A gradient must be sharded, or vary under `shard_map`, as its input does."""
    return gradient if jax.typeof(gradient) == primal_type else gradient + ad.zeros_like_aval(primal_type)


# From kept arrays and cotangents, of which those `given` are present, to whether a server answered and the gradients.
# As a primitive it raises gradwire's own errors outside jit, and vmap leaves the first result a single flag.
_gradients: Any = Primitive("gradwire_gradients")
_gradients.multiple_results = True


def _result_specs(backward: Backward) -> list[Spec]:
    return [Spec((), bool), *backward.inputs]


def _on_host(arrays: Sequence[Any], backward: Backward, given: tuple[bool, ...]) -> list[Array]:
    present = iter(arrays)
    gradients = backward(*[np.asarray(next(present)) if is_given else None for is_given in given])
    if gradients is None:
        return [np.zeros(spec.shape, spec.dtype) for spec in _result_specs(backward)]
    return [np.array(True), *gradients]


def _eagerly(*arrays: Any, backward: Backward, given: tuple[bool, ...]) -> list[jax.Array]:
    devices = {device for array in arrays if getattr(array, "committed", False) for device in array.devices()}
    return jax.device_put(_on_host(arrays, backward, given), devices.pop() if len(devices) == 1 else None)  # type: ignore[no-any-return]


def _compiled(*arrays: jax.Array, backward: Backward, given: tuple[bool, ...]) -> list[jax.Array]:
    return call_back(lambda *arrays: _on_host(arrays, backward, given), _result_specs(backward), *arrays)


def _shapes(*_: Any, backward: Backward, given: tuple[bool, ...]) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, spec.dtype) for spec in _result_specs(backward)]


def _over_batch(arrays: Sequence[Any], dims: Sequence[int | None], *, backward: Backward, given: Any) -> Any:
    pairs = list(zip(arrays, dims, strict=True))
    size = next(array.shape[dim] for array, dim in pairs if dim is not None)
    stacks = [jnp.broadcast_to(a, (size, *a.shape)) if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in pairs]
    return _gradients.bind(*stacks, backward=backward.over(size), given=given), [None, *[0] * len(backward.inputs)]


def _refuse(*_: Any, backward: Backward, given: Any) -> Any:
    raise backward.refuse("second derivatives, and forward mode over a gradient, are")


_gradients.def_impl(_eagerly)
_gradients.def_abstract_eval(_shapes)
mlir.register_lowering(_gradients, mlir.lower_fun(_compiled, multiple_results=True))
batching.primitive_batchers[_gradients] = _over_batch
ad.primitive_jvps[_gradients] = _refuse
ad.primitive_transposes[_gradients] = _refuse
