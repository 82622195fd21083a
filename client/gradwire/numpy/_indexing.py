"""Reading elements by NumPy's indices: basic ones, which give views, and integer arrays and masks, which copy."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift, step
from gradwire._trace.arrays.views import Derived, Strided, as_base, viewed
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.dispatch.table import new_arrays, supports
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.user_code.places import at_user_line
from gradwire.numpy._shapes import along, axis_of, blank, broadcast, flat, iota, reshaped
from gradwire_graph.checks import Shape
from gradwire_graph.ops.indexing import Gather, Index, Scatter
from gradwire_graph.ops.sources import Iota
from gradwire_proto.dtypes import BOOL, INT32, INT64
from gradwire_proto.errors import OutOfRangeError

_WHOLE = slice(None)


class Picks(NamedTuple):
    """What an index with arrays in it selects."""

    table: Any  # a view of the array, with the axes that the arrays index in front
    axes: int  # how many those are
    index: Any  # into those axes as one
    place: int  # where the index's axes go in the result
    within_rows: Any = None  # if the first array only counts the table's rows, the index into each row

    @property
    def rows(self) -> Any:
        return reshaped(self.table, (math.prod(self.table.shape[: self.axes]), *self.table.shape[self.axes :]))

    def read(self) -> Any:
        picked, shape = range(self.index.ndim), self.table.shape
        if self.within_rows is None:
            found = step(Gather(), self.rows, self.index)
        else:  # as in `scores[np.arange(n), labels]`, where the server can keep each row's work together
            rows = reshaped(self.table, (shape[0], math.prod(shape[1 : self.axes]), *shape[self.axes :]))
            found = step(Gather(batch_dims=1), rows, self.within_rows)
        return np.moveaxis(found, picked, [self.place + axis for axis in picked])

    def as_rows(self, value: Any) -> Any:
        """A value for the selected elements, with the index's axes in front."""
        picked, rest = range(self.index.ndim), self.table.shape[self.axes :]
        shape = (*rest[: self.place], *self.index.shape, *rest[self.place :])
        value = (
            reshaped(value, value.shape[-len(shape) :] if value.ndim > len(shape) else value.shape)
            if shape
            else reshaped(value, ())
        )
        return np.moveaxis(broadcast(value, shape), [self.place + axis for axis in picked], picked)

    def replaced(self, value: Any) -> Any:
        """The table's new values. Of several for one element, the last counts."""
        rows, index = self.rows, flat(self.index)
        values = reshaped(self.as_rows(lift(value, rows.dtype)), index.shape + rows.shape[1:])
        latest = step(Scatter(len(rows), largest=True), iota(index.size) + 1, index) - 1
        is_new = reshaped(latest >= 0, latest.shape + (1,) * (rows.ndim - 1))
        return reshaped(np.where(is_new, step(Gather(), values, latest), rows), self.table.shape)

    def totals(self, value: Any) -> Any:
        """For each element of the table, the sum of the values for it."""
        return reshaped(scattered(self.as_rows(value), self.index, len(self.rows)), self.table.shape)


def scattered(rows: Any, index: Any, length: int) -> Any:
    wide = lift(rows, INT64) if rows.dtype.kind in "biu" else rows
    return lift(step(Scatter(length), wide, index), rows.dtype)


def parts_of(index: Any) -> tuple[Any, ...]:
    """Each is an int, a slice, None, an ellipsis, or an array that is plain or traced."""
    return tuple(map(_part, index)) if isinstance(index, tuple) else (_part(index),)


def is_basic(parts: tuple[Any, ...]) -> bool:
    return all(type(part) in (int, slice) or part is None or part is ... for part in parts)


def getitem(x: Tracer, index: Any) -> Any:
    parts = parts_of(index)
    if is_basic(parts):
        view = strided(x, parts)
        return view if view.shape or ... in parts else new_arrays(view)
    value = picks_of(x, parts).read()
    return _at_scalars(x, parts) if value.shape and all(map(_is_basic_when_known, parts)) else new_arrays(value)


def _is_basic_when_known(part: Any) -> bool:
    return is_basic((part,)) or (type(part) is Tracer and part.dtype != BOOL and not part._array)


def _at_scalars(x: Tracer, parts: tuple[Any, ...]) -> Any:
    """A traced integer gives a view, as a plain one does."""

    def write(base: Any, value: Any) -> Any:
        edited = base.copy()
        edited[parts] = value
        return edited

    return viewed(Derived(x, lambda base: picks_of(base, parts).read(), write))


def strided(x: Tracer, parts: tuple[Any, ...]) -> Any:
    try:
        shape = blank(x)[parts].shape
    except IndexError as error:
        raise at_user_line(OutOfRangeError, str(error)) from None
    base, runs, old_axes = Strided.of(x)
    part, axes, rest = list(runs), list[int | None](), iter(old_axes)
    for each in _spelled_out(parts, x.ndim):
        axis = None if each is None else next(rest)
        if axis is not None:
            part[axis] = part[axis][each] if type(each) is slice else part[axis][each:][:1]
        if type(each) is not int:
            axes.append(axis)
    view = Strided(base, tuple(part), tuple(axes))
    if view.shape != shape:  # it has sliced away an axis that None had added
        return broadcast(lift(0, x.dtype), shape)
    return viewed(view)


def picks_of(x: Tracer, parts: tuple[Any, ...]) -> Picks:
    parts = tuple([each for part in parts for each in _unmasked(part)])
    advanced = [number for number, part in enumerate(parts) if type(part) is int or not is_basic((part,))]
    side_by_side = advanced == list(range(advanced[0], advanced[-1] + 1))
    basic = tuple(
        [
            part.in_place if type(part) is _Mask else part if is_basic((part,)) and type(part) is not int else _WHOLE
            for part in parts
        ]
    )
    view, spelled = strided(x, basic), _spelled_out(basic, x.ndim)
    # An ellipsis has become some number of slices.
    shift = len(spelled) - len(basic) if ... in basic else 0
    axes = [number + shift * (... in basic[:number]) for number in advanced]
    shapes = [
        np.shape(parts[number].positions if type(parts[number]) is _Mask else parts[number]) for number in advanced
    ]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        message = f"indexing arrays could not be broadcast together with shapes {' '.join(map(str, shapes))}"
        raise at_user_line(OutOfRangeError, message) from None
    if not math.prod(shape):  # NumPy then looks at no array's numbers
        parts = tuple([np.zeros(shape, INT32) if isinstance(part, np.ndarray | Tracer) else part for part in parts])
    if sum(isinstance(part, np.ndarray | _Mask) for part in parts) > 1:
        check_fits("plain indices that are broadcast together", math.prod(shape))
    indices = [checked_index(parts[number], view.shape[axis]) for number, axis in zip(advanced, axes, strict=True)]
    table = np.moveaxis(view, axes, range(len(axes)))
    picks = Picks(table, len(axes), _joined(indices, table.shape), axes[0] if side_by_side else 0)
    if len(axes) > 1 and shape[:1] == table.shape[:1] and _counts_rows(parts[advanced[0]], shape):
        return picks._replace(within_rows=broadcast(_joined(indices[1:], table.shape[1:]), shape))
    return picks


def _joined(indices: list[Any], lengths: Shape) -> Any:
    """One index into the leading axes that have these lengths, as if they were one."""
    index = indices[0]
    for length, each in zip(lengths[1:], indices[1:], strict=False):
        index = index.astype(INT64) * length + each
    return lift(index)


def _counts_rows(index: Any, shape: Shape) -> bool:
    """Whether it is known to be `np.arange` along the first of these axes."""
    if type(index) is Tracer:
        return isinstance(lift(index)._node.op, Iota) and index.shape == shape
    is_column = isinstance(index, np.ndarray) and index.shape == (shape[0], *[1] * (len(shape) - 1))
    return is_column and np.array_equal(index.ravel(), np.arange(shape[0]))


def checked_index(index: Any, length: int) -> Any:
    """With no negative numbers. A plain index is checked here, and a traced one by the server."""
    if type(index) is _Mask:
        if index.length != length:
            raise at_user_line(
                OutOfRangeError, f"a boolean index of size {index.length} does not match an axis of size {length}"
            )
        index = index.positions
    if not np.size(index):
        return np.zeros(np.shape(index), INT32)
    if type(index) is Tracer and length:
        return step(Index(length), index if index.dtype == INT32 and length < 2**31 else lift(index, INT64))
    if type(index) is np.ndarray and 0 in index.strides:
        check_fits("the copy of an index that is broadcast", index.size)
    for extreme in (0,) if type(index) is Tracer else (np.max(index), np.min(index)):
        if not -length <= int(extreme) < length:
            raise at_user_line(OutOfRangeError, f"index {extreme} is out of bounds for an axis with size {length}")
    positions = np.asarray(index, INT64)
    return np.where(positions < 0, positions + length, positions).astype(INT32 if length < 2**31 else INT64)


class _Mask(NamedTuple):
    """One axis of a mask."""

    positions: Any
    length: int
    in_place: slice | None = _WHOLE  # a single bool indexes an axis that it adds


def _unmasked(part: Any) -> list[Any]:
    if is_basic((part,)) or part.dtype != BOOL:
        return [part]
    if not (mask := concrete(part)).shape:
        return [_Mask(np.flatnonzero(mask), 1, None)]
    return [*map(_Mask, np.nonzero(mask), mask.shape)]


def _part(part: Any) -> Any:
    if type(part) is int or part is None or part is ...:
        return part
    if type(part) is slice:
        ends = part.start, part.stop, part.step
        return slice(*[end if end is None else operator.index(end) for end in ends]) if has_tracer(ends) else part
    array = new_arrays(lift(part), as_base(part)._array) if has_tracer(part) else np.asarray(part)
    if array.dtype.kind not in "biu" and (array.size or isinstance(part, np.ndarray | Tracer)):
        raise at_user_line(OutOfRangeError, f"an index has dtype {array.dtype}; expected integers or bools")
    return int(array) if isinstance(part, int | np.integer) and array.dtype != BOOL else array


def _spelled_out(parts: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """With a slice for each axis that an ellipsis, or the end, stands for."""
    missing = (_WHOLE,) * (rank - sum(part is not None and part is not ... for part in parts))
    at = parts.index(...) if ... in parts else len(parts)
    return *parts[:at], *missing, *parts[at + 1 :]


@supports("take")
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    x, index = flat(a) if axis is None else lift(a), lift(indices) if has_tracer(indices) else np.asarray(indices)
    axis, index = axis_of(x, axis or 0), index.astype(INT64) if index.dtype == BOOL else index
    if mode != "raise":
        index = index % x.shape[axis] if mode == "wrap" else np.clip(index, 0, x.shape[axis] - 1)
    return x[along(axis, index)]


@supports("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    x, index = flat(arr) if axis is None else lift(arr), _part(indices)
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    axis = axis_of(x, axis or 0)
    index = lift(checked_index(index, x.shape[axis]))
    return np.moveaxis(gathered(np.moveaxis(x, axis, -1), np.moveaxis(index, axis, -1)), -1, axis)


def gathered(x: Any, index: Any) -> Any:
    """Along the last axis, by indices that are known to be in range."""
    batch: Shape = np.broadcast_shapes(x.shape[:-1], index.shape[:-1])
    return step(Gather(len(batch)), *[broadcast(each, batch + each.shape[-1:]) for each in (x, index)])


@supports("compress")
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    return take(a, np.flatnonzero(concrete(condition)), axis)


supports("extract")(lambda condition, arr: _compress(condition, arr))


@supports("choose")
def _choose(a: Any, choices: Any) -> Any:
    index, *options = np.broadcast_arrays(lift(a), *choices)
    stack = np.stack(options, -1)
    return take_along_axis(stack, np.where(index < 0, index - len(options), index)[..., None])[..., 0]
