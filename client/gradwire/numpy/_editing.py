"""Changing an array in place."""

import functools
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift
from gradwire._trace.arrays.views import reshaped_view
from gradwire._trace.bytecode.running import is_storing, may_call
from gradwire._trace.dispatch.table import assign, stored_in, supports, writable
from gradwire._trace.user_code.places import untraceable, user_frame
from gradwire.numpy._creation import band
from gradwire.numpy._indexing import is_basic, parts_of, picks_of, strided
from gradwire.numpy._shapes import axis_of, flat, iota, reshaped
from gradwire_proto.dtypes import BOOL


def setitem(target: Tracer, index: Any, value: Any) -> None:
    x, parts = writable(target), parts_of(index)
    if x.ndim > 1 and type(index) is int and _is_for_shuffle():
        raise untraceable("shuffle is not supported for a matrix", "write x = x[rng.permutation(len(x))]")
    if is_basic(parts):
        value = lift(value, x.dtype)  # first, since it may be a view of x that the edit would outdate
        assign(strided(x, parts), value)
    elif (mask := _leading_mask(x, parts)) is not None and _is_same_for_all(value, x.ndim - mask.ndim):
        # How many elements the mask has need not be known.
        value = lift(value, x.dtype)
        value = reshaped(value, value.shape[max(0, value.ndim - (x.ndim - mask.ndim)) :])
        assign(x, np.where(reshaped(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), value, x))
    else:
        picks = picks_of(x, parts)
        if picks.index.size:
            assign(picks.table, picks.replaced(value))


def _leading_mask(x: Tracer, parts: tuple[Any, ...]) -> Any:
    """The mask, if the index is one over the first axes and takes the whole of the others."""
    mask, *rest = parts
    if is_basic((mask,)) or mask.dtype != BOOL or mask.shape != x.shape[: mask.ndim] or len(rest) > x.ndim - mask.ndim:
        return None
    return lift(mask) if is_basic(tuple(rest)) and all(part in (..., slice(None)) for part in rest) else None


def _is_for_shuffle() -> bool:
    """NumPy's shuffle swaps the rows of any other class by way of views, which loses half of them."""
    frame = user_frame()
    return may_call(frame, "shuffle") and not is_storing(frame)


def _is_same_for_all(value: Any, rank: int) -> bool:
    """Whether it has no more than one item of this rank."""
    shape = np.shape(lift(value) if has_tracer(value) else value)
    return all(dim == 1 for dim in shape[: max(0, len(shape) - rank)])


def at(ufunc: np.ufunc, target: Any, index: Any, *values: Any) -> None:
    """`ufunc.at`, in which an element that is indexed twice is changed twice."""
    x, parts = writable(target), parts_of(index)
    if is_basic(parts):
        ufunc(view := strided(x, parts), *values, out=view)
        return
    if ufunc not in (np.add, np.subtract):
        raise untraceable(f"np.{ufunc.__name__}.at is not supported", "only np.add.at and np.subtract.at are")
    picks = picks_of(x, parts)
    stored_in(picks.table, ufunc(picks.table, picks.totals(lift(values[0], np.result_type(x, *values)))))


def flat_view(x: Tracer) -> Any:
    return reshaped_view(x, (x.size,), certain=True)


@supports("copyto")
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    x = writable(dst)
    assign(x, src if where is True else np.where(lift(where), lift(src, x.dtype), x))


@supports("put")
def _put(a: Any, ind: Any, v: Any) -> None:
    flat_view(writable(a))[flat(ind) if has_tracer(ind) else np.ravel(ind)] = np.resize(flat(v), np.size(ind))


@supports("putmask")
def _putmask(a: Any, mask: Any, values: Any) -> None:
    _copyto(a, np.resize(flat(values), a.shape), where=reshaped(lift(mask, BOOL), a.shape))


@supports("put_along_axis")
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    x = flat_view(writable(arr)) if axis is None else writable(arr)
    axis = axis_of(x, axis or 0)
    grids = [reshaped(iota(dim), (dim,) + (1,) * (x.ndim - 1 - each)) for each, dim in enumerate(x.shape)]
    setitem(x, (*grids[:axis], indices, *grids[axis + 1 :]), values)


@supports("fill_diagonal")
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = writable(a)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError("the array must be a matrix, or have more dimensions that are all of one length")
    rows, columns = x.shape[-2:]
    if x.ndim == 2 and (rows <= columns or not wrap):
        values = flat(lift(val, x.dtype))
        assign(x, np.where(band(rows, columns, 0, 0), values if len(values) == 1 else np.resize(values, columns), x))
        return
    stride = functools.reduce(lambda total, dim: total * dim + 1, x.shape[1:], 1)
    diagonal = flat_view(x)[::stride]
    assign(diagonal, np.resize(flat(val), diagonal.shape))
