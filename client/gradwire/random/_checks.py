"""Checks of what the random functions are given. Each takes the function's name, with which its errors start."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradwire._arguments import as_array
from gradwire._trace.arrays.tracer import has_tracer, is_number
from gradwire._trace.user_code.places import misuse
from gradwire.random._arrays import array
from gradwire_graph.checks import Shape
from gradwire_graph.ops.randomness import UINT32
from gradwire_proto.dtypes import EXACT, REAL, DType
from gradwire_proto.errors import GradwireError


def refused(function: str, message: str) -> GradwireError:
    return misuse(f"random.{function}: {message}")


def read(function: str, name: str, value: Any) -> Any:
    """A tracer or an array of NumPy's, whose shape and dtype are still to be checked."""
    return array(value) if has_tracer(value) else as_array(f"random.{function}", name, value)


def checked_key(function: str, key: Any) -> Any:
    if str(getattr(key, "dtype", "")).startswith("key<"):
        raise refused(function, "key is one of JAX's typed keys; pass jax.random.key_data(key)")
    x = read(function, "key", key)
    if x.dtype == UINT32 and x.shape == (2,):
        return array(x)
    if x.dtype == UINT32 and x.shape[-1:] == (2,):
        raise refused(function, f"key has shape {x.shape}, so it is an array of keys; pick one, or use gradwire.vmap")
    found = f"a {type(key).__name__}" if x.dtype.kind in "OSU" else f"{x.dtype}{list(x.shape)}"
    raise refused(function, f"key is {found}; expected uint32[2], as gradwire.random.key(seed) gives")


def checked_shape(function: str, shape: Any, name: str = "shape") -> Shape:
    """One integer is the length of a vector."""
    several = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) > 0
    try:
        dims = tuple([operator.index(each) for each in (shape if several else (shape,))])
    except GradwireError:  # a traced length, whose value cannot be had
        raise
    except TypeError:
        dims = (-1,)
    if min(dims, default=0) < 0:
        raise refused(function, f"{name} is {shape!r}; expected integers that are not negative")
    return dims


def checked_dtype(function: str, dtype: Any, default: DType, allowed: tuple[DType, ...]) -> DType:
    try:
        found = default if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or found not in allowed:
        names = ", ".join(each.name for each in allowed)
        raise refused(function, f"dtype is {dtype if found is None else found.name!r}; expected one of {names}")
    return found


def checked_parameter(function: str, name: str, value: Any, shape: Shape | None = None) -> Any:
    """Real numbers, which broadcast to the shape of the draws if that is given."""
    x = read(function, name, value)
    if x.dtype not in REAL + EXACT:
        found = repr(value) if is_number(value) or value is None else f"of dtype {x.dtype}"
        raise refused(function, f"{name} is {found}; expected real numbers of at most 64 bits")
    if shape is not None:
        check_broadcast(function, f"{name} has shape", x.shape, shape)
    return array(x)


def check_broadcast(function: str, what: str, given: Shape, shape: Shape) -> None:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(dim not in (1, wanted) for dim, wanted in pairs):
        raise refused(function, f"{what} {given}, which does not broadcast to the shape of the draws, {shape}")


def checked_axis(function: str, axis: Any, rank: int) -> int:
    """It is not negative."""
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise refused(function, f"axis is {axis!r}; expected an integer from {-rank} to {rank - 1}")
    return int(axis) % rank
