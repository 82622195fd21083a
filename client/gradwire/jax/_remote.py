"""A call on a server as a JAX primitive. Its derivatives are calls too, so it has them to any order."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradwire._adapters.program import RemoteCall, differentiable
from gradwire.jax._callback import call_back
from gradwire.jax._linear import linear
from gradwire.jax._renewal import Renewal
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec


def call_server(call: RemoteCall, arrays: Sequence[Any], renew: Renewal | None = None) -> tuple[Any, list[jax.Array]]:
    """Whether a server answered, and the results. Compiled code asks `renew` for the call each time that it runs."""
    served, *results = _remote.bind(*arrays, call=call, renew=renew)
    return served, results


def gradients_from(
    call: RemoteCall, arrays: Sequence[Any], cotangents: Sequence[Any], renew: Renewal | None = None
) -> tuple[Any, list[jax.Array]]:
    """For a backward pass. JAX's complex cotangents and gradients are the conjugates of ours."""
    served, results = call_server(call, [*arrays, *[jnp.conj(g) for g in cotangents if g is not None]], renew)
    return served, [jnp.conj(result) for result in results]


def spec_of(array: Any) -> Spec:
    return Spec(np.shape(array), jax.typeof(array).dtype)


# As a primitive it raises gradwire's own errors outside jit, and vmap leaves the first result a single flag.
_remote: Any = Primitive("gradwire_call")
_remote.multiple_results = True


def _result_specs(call: RemoteCall) -> list[Spec]:
    return [Spec((), bool), *call.results]


def _on_host(arrays: Sequence[Any], call: RemoteCall) -> list[Array]:
    if (results := call(*map(np.asarray, arrays))) is None:
        return [np.zeros(spec.shape, spec.dtype) for spec in _result_specs(call)]
    return [np.array(True), *results]


def _eagerly(*arrays: Any, call: RemoteCall, renew: Renewal | None) -> list[jax.Array]:
    devices = {device for array in arrays if getattr(array, "committed", False) for device in array.devices()}
    return jax.device_put(_on_host(arrays, call), devices.pop() if len(devices) == 1 else None)  # type: ignore[no-any-return]


def _compiled(*arrays: jax.Array, call: RemoteCall, renew: Renewal | None) -> list[jax.Array]:
    if renew:
        renew.check()
    return call_back(lambda *arrays: _on_host(arrays, renew() if renew else call), _result_specs(call), *arrays)


def _shapes(*_: Any, call: RemoteCall, renew: Renewal | None) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, spec.dtype) for spec in _result_specs(call)]


def _over_batch(arrays: Sequence[Any], dims: Sequence[int | None], *, call: RemoteCall, renew: Renewal | None) -> Any:
    pairs, mapped = list(zip(arrays, dims, strict=True)), [dim is not None for dim in dims]
    size = next(array.shape[dim] for array, dim in pairs if dim is not None)
    stacks = [array if dim is None else jnp.moveaxis(array, dim, 0) for array, dim in pairs]
    batched = renew and renew.then(lambda program: program.over(size, mapped))
    results = _remote.bind(*stacks, call=call.over(size, mapped), renew=batched)
    return results, [None, *[0] * len(call.results)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: RemoteCall, renew: Renewal | None) -> Any:
    renew = renew and renew.among_others()
    served, results = call_server(call, primals, renew)
    program, outputs = call.program([*map(spec_of, primals)]), differentiable(call)
    wrt = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def forward(arrays: list[jax.Array], changes: list[jax.Array]) -> list[jax.Array]:
        return call_server(program.jvp(wrt), arrays + changes, renew and renew.then(lambda each: each.jvp(wrt)))[1]

    def transposed(arrays: list[jax.Array], cotangents: list[Any]) -> list[jax.Array]:
        given = [index for index, g in zip(outputs, cotangents, strict=True) if g is not None]
        pulled_back = renew and renew.then(lambda each: each.vjp(wrt, given))
        return gradients_from(program.vjp(wrt, given), arrays, cotangents, pulled_back)[1]

    changes: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in (served, *results)]
    if outputs and wrt:
        found = linear(forward, transposed, [results[i] for i in outputs], primals, [tangents[i] for i in wrt])
        for index, tangent in zip(outputs, found, strict=True):
            changes[1 + index] = tangent
    return [served, *results], changes


_remote.def_impl(_eagerly)
_remote.def_abstract_eval(_shapes)
mlir.register_lowering(_remote, mlir.lower_fun(_compiled, multiple_results=True))
batching.primitive_batchers[_remote] = _over_batch
ad.primitive_jvps[_remote] = _jvp
