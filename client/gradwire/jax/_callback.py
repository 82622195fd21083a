"""Calls Python from compiled code without losing double precision.

`jax.enable_x64` holds for one thread, and a callback may run on another, where JAX would round its arguments and
results to 32 bits. So 64-bit numbers cross as pairs of words.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradwire_proto.dtypes import COMPLEX128, FLOAT64, Array
from gradwire_proto.spec import Spec

_WORD_DIMS = {FLOAT64: (2,), COMPLEX128: (2, 2)}


def call_back(function: Callable[..., Sequence[Array]], results: Sequence[Spec], *arrays: jax.Array) -> list[jax.Array]:
    """`function` takes NumPy arrays, and returns some that match `results`."""
    specs = [Spec(array.shape, array.dtype) for array in arrays]
    crossing = [_in_words(spec) for spec in results]

    def on_host(*words: jax.Array) -> list[Array]:
        arguments = [_view(np.asarray(each), spec) for each, spec in zip(words, specs, strict=True)]
        return [_view(result, spec) for result, spec in zip(function(*arguments), crossing, strict=True)]

    shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in crossing]  # type: ignore[no-untyped-call]
    return list(map(_from_words, jax.pure_callback(on_host, shapes, *map(_to_words, arrays)), results))


def _in_words(spec: Spec) -> Spec:
    return Spec(spec.shape + _WORD_DIMS[spec.dtype], np.uint32) if spec.dtype in _WORD_DIMS else spec


def _view(array: Array, spec: Spec) -> Array:
    return array.ravel().view(spec.dtype).reshape(spec.shape)


def _to_words(array: jax.Array) -> jax.Array:
    if array.dtype == COMPLEX128:
        array = jnp.stack([array.real, array.imag], axis=-1)
    return jax.lax.bitcast_convert_type(array, np.uint32) if array.dtype == FLOAT64 else array


def _from_words(words: jax.Array, spec: Spec) -> jax.Array:
    if spec.dtype not in _WORD_DIMS:
        return words
    doubles = jax.lax.bitcast_convert_type(words, FLOAT64)
    return doubles if spec.dtype == FLOAT64 else jax.lax.complex(doubles[..., 0], doubles[..., 1])
