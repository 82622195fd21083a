"""Sorting and searching."""

import functools
from collections import namedtuple
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import common_dtype, lift, step
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.dispatch.table import supports
from gradwire.numpy._indexing import gathered, take
from gradwire.numpy._reductions import reduce
from gradwire.numpy._shapes import broadcast, flat, iota, last, reshaped
from gradwire_graph.ops.indexing import Gather
from gradwire_graph.ops.sequences import Argsort
from gradwire_proto.dtypes import BOOL, COMPLEX


def _order(x: Any, descending: bool = False) -> Any:
    """Along the last axis. Equal elements keep their order."""
    if descending:
        return x.shape[-1] - 1 - _order(x[..., ::-1])[..., ::-1]
    if x.dtype in COMPLEX:
        return _lexsort([x.imag, x.real])
    return step(Argsort(), x)


@supports("argsort")
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: bool = False) -> Any:
    order = _order(last(a, axis), descending)
    return order if axis is None else np.moveaxis(order, -1, axis)


@supports("sort")
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: bool = False) -> Any:
    x = last(a, axis)
    ordered = gathered(x, _order(x, descending))
    return ordered if axis is None else np.moveaxis(ordered, -1, axis)


# NumPy leaves the order within each side open, and sorted is one such order.
supports("partition")(lambda a, kth, axis=-1: _sort(a, axis))
supports("argpartition")(lambda a, kth, axis=-1: _argsort(a, axis))


@supports("lexsort")
def _lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = [last(key, axis) for key in keys]
    order = _order(first)
    for key in others:
        order = gathered(order, _order(gathered(key, order)))
    return np.moveaxis(order, -1, axis)


def _first_extreme(kind: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    x, shape = last(a, axis), list(np.shape(lift(a)))
    found = (x == reduce(kind, x, -1, True)) | np.isnan(x)
    first = reduce("min", np.where(found, iota(x.shape[-1]), x.shape[-1] - 1), -1, False)
    kept = [1 if axis is None or each == axis % len(shape) else dim for each, dim in enumerate(shape)]
    return reshaped(first, tuple(kept)) if keepdims else first


supports("argmax")(functools.partial(_first_extreme, "max"))
supports("argmin")(functools.partial(_first_extreme, "min"))


@supports("searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """A binary search, which settles one bit of each position at a time."""
    dtype = common_dtype(lift(a), lift(v))
    table, values = lift(a if sorter is None else take(a, sorter), dtype), lift(v, dtype)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError("searchsorted takes a vector, and a side that is 'left' or 'right'")
    count = broadcast(lift(0), values.shape)
    for bit in reversed(range(len(table).bit_length())):
        probe = step(Gather(), table, count + ((1 << bit) - 1))
        is_before = probe < values if side == "left" else probe <= values
        is_before |= np.isnan(values) & (~np.isnan(probe) | (side == "right"))  # NaN sorts last
        count = np.where(is_before & (count + (1 << bit) <= len(table)), count + (1 << bit), count)
    return count


@supports("digitize")
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = lift(bins), "left" if right else "right"
    falling = edges[0] > edges[-1]
    count = searchsorted(np.where(falling, edges[::-1], edges), x, side)
    return np.where(falling, len(edges) - count, count)


@supports("isin")
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    x, table = lift(element), np.sort(flat(test_elements))
    if not table.size:
        return broadcast(lift(invert), x.shape)
    return (table[np.minimum(searchsorted(table, x), len(table) - 1)] == x) != invert


supports("nonzero")(lambda a: tuple(map(lift, np.nonzero(concrete(lift(a, BOOL))))))
supports("flatnonzero")(lambda a: lift(np.flatnonzero(concrete(lift(a, BOOL)))))
supports("argwhere")(lambda a: lift(np.argwhere(concrete(lift(a, BOOL)))))


@supports("unique")
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """Each value's gradient goes to the first element that has it."""
    _, first, inverse, counts = np.unique(concrete(ar), True, True, True, axis, equal_nan=equal_nan)
    wanted = zip((first, inverse, counts), (return_index, return_inverse, return_counts), strict=True)
    values, others = take(ar, first, axis), [lift(each) for each, is_wanted in wanted if is_wanted]
    return (values, *others) if others else values


_All = namedtuple("_All", "values indices inverse_indices counts")
_Counts = namedtuple("_Counts", "values counts")
_Inverse = namedtuple("_Inverse", "values inverse_indices")
supports("unique_values")(lambda x: _unique(x, equal_nan=False))
supports("unique_all")(lambda x: _All(*_unique(x, True, True, True, equal_nan=False)))
supports("unique_counts")(lambda x: _Counts(*_unique(x, return_counts=True, equal_nan=False)))
supports("unique_inverse")(lambda x: _Inverse(*_unique(x, return_inverse=True, equal_nan=False)))
