"""Functions that make arrays or move their elements."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._trace.places import at_user_line, untraceable
from gradwire._trace.tracer import SUPPORTED, Tracer, common_dtype, lift, located_trace, step, supports
from gradwire_graph.checks import Shape, broadcast_shapes, check_tensor
from gradwire_graph.ops import sources
from gradwire_graph.ops.shape_ops import Broadcast, Concatenate, Diagonal, Reshape, Slice, Transpose
from gradwire_proto.dtypes import BOOL
from gradwire_proto.errors import GradwireError
from gradwire_proto.spec import Spec


def blank(x: Tracer) -> Any:
    """An array of x's shape with no memory, on which NumPy works out a shape or refuses bad arguments."""
    return _blank(x.shape)


@functools.lru_cache(maxsize=256)
def _blank(shape: Shape) -> Any:
    return np.broadcast_to(np.False_, shape)


def reshaped(x: Tracer, shape: Shape) -> Tracer:
    return x if x.shape == shape else step(Reshape(shape), x)


def band(rows: int, columns: int, first: int, last: int) -> Tracer:
    """A bool matrix that is true where first <= column - row <= last."""
    rows, columns, first, last = map(operator.index, (rows, columns, first, last))
    try:
        check_tensor("the result", Spec((rows, columns), BOOL), required=True)
    except GradwireError as error:
        raise at_user_line(type(error), f"band: {error}") from None
    return Tracer(sources.band(located_trace().graph, rows, columns, first, last))


supports("shape")(lambda a: a.shape)
supports("ndim")(lambda a: a.ndim)
supports("size")(lambda a, axis=None: np.size(blank(a), axis))


@supports("reshape")
def _reshape(a: Any, shape: Any, order: str = "C") -> Tracer:
    if order != "C":
        raise untraceable(f"order={order!r} is not supported", "transpose first")
    return reshaped(lift(a), blank(a).reshape(shape).shape)


supports("ravel")(lambda a, order="C": _reshape(a, -1, order))
supports("squeeze")(lambda a, axis=None: _reshape(a, blank(a).squeeze(axis).shape))
supports("expand_dims")(lambda a, axis: _reshape(a, np.expand_dims(blank(a), axis).shape))
supports("atleast_1d")(lambda a: _reshape(a, np.atleast_1d(blank(a)).shape))
supports("atleast_2d")(lambda a: _reshape(a, np.atleast_2d(blank(a)).shape))


@supports("broadcast_to")
def broadcast_to(array: Any, shape: Any) -> Tracer:
    x, dims = lift(array), np.broadcast_shapes(shape)
    return x if x.shape == dims else step(Broadcast(dims), x)


def _permuted(a: Any, function: Any, *arguments: Any) -> Tracer:
    # Each axis of the probe has its own number as its length.
    axes = function(_blank(tuple(range(a.ndim))), *arguments).shape
    return lift(a) if axes == tuple(range(a.ndim)) else step(Transpose(axes), lift(a))


supports("transpose")(lambda a, axes=None: _permuted(a, np.transpose, axes))
supports("swapaxes")(lambda a, axis1, axis2: _permuted(a, np.swapaxes, axis1, axis2))
supports("moveaxis")(lambda a, source, destination: _permuted(a, np.moveaxis, source, destination))
supports("matrix_transpose", "linalg.matrix_transpose")(lambda x: np.swapaxes(x, -1, -2))


def _index(x: Tracer, index: Any) -> Tracer:
    """A slice that keeps every axis, and then a reshape that drops and adds axes of length 1."""
    parts = tuple(map(_index_part, index)) if isinstance(index, tuple) else (_index_part(index),)
    x = lift(x)
    sizes, shape = x.shape, blank(x)[parts].shape
    parts = tuple([part for part in parts if part is not None])
    starts, strides, dims = [0] * len(sizes), [1] * len(sizes), list(sizes)
    axis = 0
    for part in parts:
        if part is ...:
            axis += len(sizes) - len(parts)
        elif isinstance(part, slice):
            run = range(sizes[axis])[part]
            starts[axis], strides[axis], dims[axis] = max(run.start, 0), run.step if len(run) > 1 else 1, len(run)
        else:
            starts[axis], dims[axis] = part % sizes[axis], 1
        axis += 1
    if tuple(dims) != sizes or -1 in strides:
        x = step(Slice(tuple(starts), tuple(strides), tuple(dims)), x)
    return reshaped(x, shape)


def _index_part(part: Any) -> Any:
    if type(part) in (int, slice) or part is None or part is ...:
        return part
    if isinstance(part, np.ndarray) and not part.shape:
        part = part[()]
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    raise untraceable(
        "an index may only hold integers, slices, None and ...",
        "for a mask use np.where(mask, x, 0), and for an index array multiply by a one-hot array",
    )


SUPPORTED[np.ndarray.__getitem__] = _index


@supports("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Tracer:
    parts = [lift(each) if axis is not None else _reshape(lift(each), -1) for each in arrays]
    dtype = np.dtype(dtype or common_dtype(*parts))
    axis = operator.index(axis or 0)
    return step(Concatenate(axis + parts[0].ndim * (axis < 0)), *[lift(part, dtype) for part in parts])


@supports("stack")
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Tracer:
    return _concatenate([np.expand_dims(lift(each), axis) for each in arrays], axis, dtype=dtype)


@supports("hstack")
def _hstack(tup: Sequence[Any]) -> Tracer:
    parts: list[Any] = [np.atleast_1d(lift(each)) for each in tup]
    return _concatenate(parts, int(parts[0].ndim > 1))


supports("vstack")(lambda tup: _concatenate([np.atleast_2d(lift(each)) for each in tup]))


@supports("diagonal")
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    length = blank(a).diagonal(offset, axis1, axis2).shape[-1]
    matrices = _permuted(a, np.moveaxis, (axis1, axis2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    return step(Diagonal(), matrices[..., row : row + length, column : column + length])


supports("linalg.diagonal")(lambda x, offset=0: _diagonal(x, offset, -2, -1))


@supports("diag")
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    n, padding = len(v) + abs(k), _full(abs(k), 0, v.dtype)
    row = v if k == 0 else _concatenate([padding, v] if k > 0 else [v, padding])
    return np.where(band(n, n, k, k), row, lift(0, v.dtype))


@supports("tril")
def _tril(m: Any, k: int = 0) -> Any:
    rows, columns = (m.shape * 2)[-2:]
    return np.where(band(rows, columns, -rows, k), m, lift(0, m.dtype))


@supports("triu")
def _triu(m: Any, k: int = 0) -> Any:
    rows, columns = (m.shape * 2)[-2:]
    return np.where(band(rows, columns, k, columns), m, lift(0, m.dtype))


# NumPy calls these when they are given like=. None of them sends its elements.


@supports("eye")
def _eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float, order: str = "C") -> Tracer:
    return lift(band(N, N if M is None else M, k, k), np.dtype(dtype))


@supports("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    return broadcast_to(lift(fill_value, None if dtype is None else np.dtype(dtype)), shape)


@supports("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return _full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


supports("identity")(lambda n, dtype=None: _eye(n, dtype=dtype))
supports("zeros")(lambda shape, dtype=None, order="C": _full(shape, 0, np.dtype(dtype)))
supports("ones")(lambda shape, dtype=None, order="C": _full(shape, 1, np.dtype(dtype)))
supports("zeros_like")(lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape))
supports("ones_like")(lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape))
supports("array", "asarray")(lambda object, dtype=None: lift(object, None if dtype is None else np.dtype(dtype)))


def with_common_batch(*matrices: Tracer) -> list[Tracer]:
    batch = broadcast_shapes(*[each.shape[:-2] for each in matrices])
    return [broadcast_to(each, batch + each.shape[-2:]) for each in matrices]


def rows_of(x: Tracer) -> Tracer:
    """Every axis but the last, as one."""
    return reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
