"""Keys and bits. Every draw, and every new key, is the hash of a key and a position."""

import math
from typing import Any

import numpy as np

from gradwire._trace.arrays.seeds import as_seed
from gradwire.random._arrays import applied, array, constant, positions, result
from gradwire.random._checks import checked_dtype, checked_key, checked_shape, read, refused
from gradwire_graph.checks import Shape
from gradwire_graph.ops.randomness import UINT32, UINT64, Threefry
from gradwire_proto.dtypes import EXACT, DType

_UNSIGNED = tuple([dtype for dtype in EXACT if dtype.kind == "u"])


def key(seed: Any) -> Any:
    """The key for an integer of up to 64 bits, which may be traced."""
    seed = _integer("key", "seed", seed, range(-(2**63), 2**64))
    # As in JAX, the sign of a narrower integer does not reach the high word.
    return _as_keys(array(seed if seed.dtype.itemsize == 8 else array(seed, UINT32), UINT64))


def split(key: Any, num: int | tuple[int, ...] = 2) -> Any:
    """So many new keys, or an array of keys of that shape. Their draws are independent of each other's."""
    return split_key(checked_key("split", key), checked_shape("split", num, "num"))


def fold_in(key: Any, data: Any) -> Any:
    """A new key for each integer of 32 bits, such as the number of a step. It may be traced."""
    key, data = checked_key("fold_in", key), _integer("fold_in", "data", data, range(2**32))
    return _as_keys(applied(Threefry(), key[0], key[1], constant(0, UINT32), array(data, UINT32)))


def bits(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """Uniform unsigned integers, by default uint64."""
    key, shape = checked_key("bits", key), checked_shape("bits", shape)
    return result(random_bits(key, shape, checked_dtype("bits", dtype, UINT64, _UNSIGNED)))


def split_key(key: Any, shape: Shape = (2,)) -> Any:
    return _as_keys(_hashes(key, shape))


def random_bits(key: Any, shape: Shape, dtype: DType) -> Any:
    hashes = _hashes(key, shape)
    if dtype == UINT64:
        return hashes
    high, low = _words(hashes)
    return array(high ^ low, dtype)


def _hashes(key: Any, shape: Shape) -> Any:
    if math.prod(shape) < 2**32:
        counter = constant(0, UINT32), positions(shape, UINT32)
    else:
        counter = _words(positions(shape, UINT64))
    return applied(Threefry(), key[0], key[1], *counter)


def _words(x: Any) -> tuple[Any, Any]:
    """The high half of each uint64, and the low half."""
    return array(x >> constant(32, UINT64), UINT32), array(x, UINT32)


def _as_keys(x: Any) -> Any:
    return np.stack(_words(x), axis=-1)


def _integer(function: str, name: str, value: Any, allowed: range) -> Any:
    """One integer, as an array. Only Python's must be in the range, since the others wrap around, as in JAX."""
    if type(value) is int and value not in allowed:
        raise refused(function, f"{name} is {value}; expected an integer from {allowed[0]} to {allowed[-1]}")
    if (x := read(function, name, as_seed(value))).shape:
        raise refused(function, f"{name} has shape {x.shape}; expected one integer, or use gradwire.vmap for several")
    if x.dtype.kind not in "iu":
        raise refused(function, f"{name} is {value!r}; expected an integer")
    return array(x)
