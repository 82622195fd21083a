"""Functions that join arrays, or repeat and shift their elements."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import common_dtype, lift, step
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.dispatch.table import supports
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.user_code.places import untraceable
from gradwire.numpy._shapes import along, axis_of, broadcast, flat, reshaped
from gradwire_graph.ops.shape_ops import Concatenate, Window
from gradwire_proto.dtypes import Array

# Positions that fall into more runs than this are gathered, and fewer are sliced, which fuses better.
_MAX_RUNS = 8
_STATISTICS: dict[str, Any] = {"mean": np.mean, "median": np.median, "maximum": np.max, "minimum": np.min}


@supports("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = [*map(flat if axis is None else lift, arrays)]
    dtype = np.dtype(dtype or common_dtype(*parts))
    axis = operator.index(axis or 0)
    return step(Concatenate(axis + parts[0].ndim * (axis < 0)), *[lift(part, dtype) for part in parts])


@supports("stack")
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Any:
    return _concatenate([np.expand_dims(lift(each), axis) for each in arrays], axis, dtype=dtype)


@supports("hstack")
def _hstack(tup: Sequence[Any], *, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(lift(each)) for each in tup]
    return _concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


supports("vstack")(lambda tup, *, dtype=None: _concatenate([np.atleast_2d(lift(x)) for x in tup], dtype=dtype))
supports("dstack")(lambda tup: _concatenate([np.atleast_3d(lift(x)) for x in tup], 2))
supports("column_stack")(lambda tup: _concatenate([x if x.ndim > 1 else flat(x)[:, None] for x in map(lift, tup)], 1))
supports("append")(lambda arr, values, axis=None: _concatenate([arr, values], axis))


@supports("block")
def _block(arrays: Any) -> Any:
    def depth(part: Any) -> int:
        return 1 + depth(part[0]) if isinstance(part, list) else 0

    def rank(part: Any) -> int:
        return max(map(rank, part)) if isinstance(part, list) else int(np.ndim(part))

    def joined(part: Any, levels: int) -> Any:
        if depth(part) != levels:
            raise ValueError("List depths are mismatched.")
        if levels:
            return _concatenate([joined(each, levels - 1) for each in part], -levels)
        return reshaped(x := lift(part), (1,) * (ndim - x.ndim) + x.shape)

    ndim = max(depth(arrays), rank(arrays))
    return joined(arrays, depth(arrays))


def _at(x: Any, positions: Array, axis: int) -> Any:
    """The elements at plain positions along an axis."""
    runs, start = list[slice](), 0
    while start < len(positions) and len(runs) <= _MAX_RUNS:
        gaps = np.diff(positions[start:])
        stride = int(gaps[0]) if len(gaps) else 1
        count = 1 + int(np.argmin(np.append(gaps == stride, False))) if stride else 1
        runs.append(Window((int(positions[start]),), (stride or 1,)).slices((count,))[0])
        start += count
    if not 0 < len(runs) <= _MAX_RUNS:
        return x[along(axis, positions)]
    return _concatenate([x[along(axis, run)] for run in runs], axis)


@supports("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = lift(a)
    if axis is None:
        return reshaped(_roll(flat(x), shift, 0), x.shape)
    for by, each in np.broadcast(concrete(shift), axis):
        each = axis_of(x, each)
        if x.size and (cut := -int(by) % x.shape[each]):
            x = _concatenate([x[along(each, slice(cut, None))], x[along(each, slice(cut))]], each)
    return x


@supports("repeat")
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    x, counts = flat(a) if axis is None else lift(a), concrete(repeats)
    axis = axis_of(x, axis or 0)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if counts.size != 1 or counts.item() < 0:
        check_fits("the indices for np.repeat", counts.sum(dtype=float))
        return x[along(axis, np.repeat(np.arange(length), counts))]
    count = operator.index(counts.item())
    copies = broadcast(reshaped(x, (*before, length, 1, *after)), (*before, length, count, *after))
    return reshaped(copies, (*before, length * count, *after))


@supports("tile")
def _tile(A: Any, reps: Any) -> Any:
    x, counts = lift(A), np.atleast_1d(concrete(reps)).tolist()
    rank = max(x.ndim, len(counts))
    shape, counts = (1,) * (rank - x.ndim) + x.shape, [1] * (rank - len(counts)) + counts
    spread = reshaped(x, tuple([each for dim in shape for each in (1, dim)]))
    copies = broadcast(spread, tuple(itertools.chain(*zip(counts, shape, strict=True))))
    return reshaped(copies, tuple(map(operator.mul, counts, shape)))


@supports("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    x = lift(array)
    widths = np.broadcast_to(concrete(pad_width), (x.ndim, 2)).tolist()
    if mode not in ("constant", "empty", "edge", "wrap", "reflect", "symmetric", *_STATISTICS):
        raise untraceable(f"np.pad's mode {mode!r} is not supported", "build the border with np.concatenate")
    if np.min(widths, initial=0) < 0:
        raise ValueError("index can't contain negative values")
    for axis, (before, after) in enumerate(widths):
        if not before and not after:
            continue
        if mode in ("edge", "wrap", "reflect", "symmetric"):
            check_fits("the indices for np.pad", before + x.shape[axis] + after)
            x = _at(x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
            continue
        if mode in _STATISTICS:
            fills = [_STATISTICS[mode](x, axis, keepdims=True)] * 2
            fills = [np.rint(each) for each in fills] if x.dtype.kind in "iu" else fills
        elif np.ndim(constant_values):
            fills = list(np.broadcast_to(lift(constant_values), (x.ndim, 2))[axis])
        else:
            fills = [constant_values] * 2
        shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in (before, after)]
        first, final = (broadcast(lift(fill, x.dtype), shape) for fill, shape in zip(fills, shapes, strict=True))
        x = _concatenate([first, x, final], axis)
    return x


@supports("delete")
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    x = flat(arr) if axis is None else lift(arr)
    axis = axis_of(x, axis or 0)
    check_fits("the indices for np.delete", x.shape[axis])
    return _at(x, np.delete(np.arange(x.shape[axis]), obj if isinstance(obj, slice) else concrete(obj)), axis)


@supports("insert")
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    x = flat(arr) if axis is None else lift(arr)
    places: Any = obj if isinstance(obj, slice) else concrete(obj)
    axis, new = axis_of(x, axis or 0), lift(values, x.dtype)
    check_fits("the indices for np.insert", x.shape[axis])
    length, count = x.shape[axis], np.size(np.arange(x.shape[axis])[places] if isinstance(obj, slice) else places)
    new = reshaped(new, (1,) * (x.ndim - new.ndim) + new.shape)
    if count == 1:  # any number of items go in at one place
        new = np.moveaxis(new, 0, axis) if not isinstance(obj, slice) and not np.ndim(places) else new
        count = new.shape[axis]
    both = _concatenate([x, broadcast(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))], axis)
    return _at(both, np.insert(np.arange(length), places, length + np.arange(count)), axis)


@supports("resize")
def _resize(a: Any, new_shape: Any) -> Any:
    shape = np.broadcast_shapes(new_shape)
    size = functools.reduce(operator.mul, shape, 1)
    return reshaped(_tile(flat(a), -(-size // max(np.size(a), 1)))[:size], shape)
