"""Gives a JAX function the server as its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradwire._adapters.backward import SECOND_DERIVATIVES, Backward
from gradwire._adapters.loss import Evaluation
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire.jax._callback import call_back
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec

Forward = Callable[..., Sequence[jax.Array]]
Call = Backward | Evaluation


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
        served, results = call_server(backward, arrays)

        def the_servers() -> Any:
            return tuple(map(typed_as, types, map(jnp.conj, results)))

        def our_own() -> Any:
            dense = [jnp.zeros(g.shape, g.dtype) if isinstance(g, SymbolicZero) else g for g in cotangents]
            return jax.vjp(outputs_of, *inputs)[1](tuple(dense))

        if remote.fallback and isinstance(served, jax.core.Tracer):
            return jax.lax.cond(served, the_servers, our_own)
        return our_own() if remote.fallback and not served else the_servers()

    function = jax.custom_vjp(outputs_of)
    function.defvjp(outputs_and_residuals, gradients, symbolic_zeros=True)
    return function(*inputs)


def call_server(call: Call, arrays: Sequence[Any]) -> tuple[Any, list[jax.Array]]:
    """Whether a server answered, and the results. An array may be None."""
    given = tuple(array is not None for array in arrays)
    served, *results = _remote.bind(*[array for array in arrays if array is not None], call=call, given=given)
    return served, results


def typed_as(primal_type: Any, gradient: jax.Array) -> jax.Array:
    """A gradient must be sharded, or vary under `shard_map`, as its input does."""
    return gradient if jax.typeof(gradient) == primal_type else gradient + ad.zeros_like_aval(primal_type)


# From the arrays that are `given` to whether a server answered, and the results.
# As a primitive it raises gradwire's own errors outside jit, and vmap leaves the first result a single flag.
_remote: Any = Primitive("gradwire_call")
_remote.multiple_results = True


def _result_specs(call: Call) -> list[Spec]:
    return [Spec((), bool), *call.results]


def _on_host(arrays: Sequence[Any], call: Call, given: tuple[bool, ...]) -> list[Array]:
    present = iter(arrays)
    arguments: list[Any] = [np.asarray(next(present)) if is_given else None for is_given in given]
    results = call(*arguments)
    if results is None:
        return [np.zeros(spec.shape, spec.dtype) for spec in _result_specs(call)]
    return [np.array(True), *results]


def _eagerly(*arrays: Any, call: Call, given: tuple[bool, ...]) -> list[jax.Array]:
    devices = {device for array in arrays if getattr(array, "committed", False) for device in array.devices()}
    return jax.device_put(_on_host(arrays, call, given), devices.pop() if len(devices) == 1 else None)  # type: ignore[no-any-return]


def _compiled(*arrays: jax.Array, call: Call, given: tuple[bool, ...]) -> list[jax.Array]:
    return call_back(lambda *arrays: _on_host(arrays, call, given), _result_specs(call), *arrays)


def _shapes(*_: Any, call: Call, given: tuple[bool, ...]) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, spec.dtype) for spec in _result_specs(call)]


def _over_batch(arrays: Sequence[Any], dims: Sequence[int | None], *, call: Call, given: Any) -> Any:
    pairs = list(zip(arrays, dims, strict=True))
    size = next(array.shape[dim] for array, dim in pairs if dim is not None)
    stacks = [jnp.broadcast_to(a, (size, *a.shape)) if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in pairs]
    return _remote.bind(*stacks, call=call.over(size), given=given), [None, *[0] * len(call.results)]


def _refuse(*_: Any, call: Call, given: Any) -> Any:
    raise call.refuse(SECOND_DERIVATIVES)


_remote.def_impl(_eagerly)
_remote.def_abstract_eval(_shapes)
mlir.register_lowering(_remote, mlir.lower_fun(_compiled, multiple_results=True))
batching.primitive_batchers[_remote] = _over_batch
ad.primitive_jvps[_remote] = _refuse
ad.primitive_transposes[_remote] = _refuse
