"""Functions that make arrays. NumPy hands most of them to a tracer only if they are given `like=`."""

import functools
import math
import operator
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, common_dtype, has_tracer, lift, literal, located_trace, step
from gradwire._trace.arrays.views import as_base, reshaped_view
from gradwire._trace.dispatch.table import new_arrays, supports
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.recorder.trace import check_array
from gradwire.numpy._shapes import blank, broadcast, flat, iota, reshaped, viewing
from gradwire_graph.ops import sources
from gradwire_graph.ops.shape_ops import DiagonalMatrix
from gradwire_proto.dtypes import BOOL, FLOAT64
from gradwire_proto.spec import Spec

# In `gradwire.numpy` these give traced arrays whatever their arguments, so that those can be edited.
MAKERS = {"array", "zeros", "ones", "empty", "full", "eye", "identity", "tri", "arange", "linspace", "copy"}
MAKERS |= {"zeros_like", "ones_like", "empty_like", "full_like"}


def band(rows: int, columns: int, first: int, last: int) -> Any:
    """A bool matrix that is true where first <= column - row <= last."""
    rows, columns, first, last = map(operator.index, (rows, columns, first, last))
    check_array("band: the result", Spec((rows, columns), BOOL))
    return Tracer(sources.band(located_trace().graph, rows, columns, first, last))


def copied(a: Any, row_major: bool = False) -> Any:
    x = new_arrays(lift(a), array=True)
    x._row_major = row_major
    return x


def _dtype(dtype: Any) -> Any:
    return None if dtype is None else np.dtype(dtype)


@viewing("array")
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Any:
    x = _asarray(object, dtype, None if copy else order) if has_tracer(object) else _constant(np.asarray(object, dtype))
    x = x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x
    return copied(x, order == "C" or (isinstance(object, list | tuple) and order != "F")) if copy else x


@viewing("asarray", "asanyarray", "from_dlpack")
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    x = as_base(a)
    is_new = copy or isinstance(a, list | tuple) or not x._array or _dtype(dtype) not in (None, x.dtype)
    return (
        copied(lift(x, _dtype(dtype)), isinstance(a, list | tuple) and order != "F") if is_new else in_order(x, order)
    )


viewing("ascontiguousarray")(lambda a, dtype=None: np.atleast_1d(_asarray(a, dtype, "C")))


def in_order(x: Any, order: Any) -> Any:
    """NumPy copies an array only if it does not have the order already."""
    if order == "F":
        return in_order(x.T, "C").T
    return reshaped_view(x, x.shape, gaps=False) if order == "C" else x


def _constant(array: Any) -> Any:
    """A loop over it gives plain numbers, which may then index at no cost."""
    x = lift(array)
    located_trace().values.known[x._node] = np.broadcast_to(array.copy(), array.shape)
    return x


viewing("copy")(lambda a, order="K", subok=False: copied(a, order == "C"))


@viewing("full")
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    return copied(broadcast(lift(fill_value, _dtype(dtype)), np.broadcast_shapes(shape)), order == "C")


@viewing("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
    model = as_base(a) if has_tracer(a) else np.asarray(a)
    return full(model.shape if shape is None else shape, fill_value, model.dtype if dtype is None else dtype, order)


viewing("zeros", "empty")(lambda shape, dtype=None, order="C": full(shape, 0, np.dtype(dtype), order))
viewing("ones")(lambda shape, dtype=None, order="C": full(shape, 1, np.dtype(dtype), order))
viewing("zeros_like", "empty_like")(
    lambda a, dtype=None, order="K", *, shape=None: _full_like(a, 0, dtype, order, shape=shape)
)
viewing("ones_like")(lambda a, dtype=None, order="K", *, shape=None: _full_like(a, 1, dtype, order, shape=shape))


@viewing("eye")
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float, order: str = "C") -> Any:
    return copied(lift(band(N, N if M is None else M, k, k), np.dtype(dtype)), order == "C")


viewing("identity")(lambda n, dtype=None: eye(n, dtype=dtype))
supports("tri")(lambda N, M=None, k=0, dtype=float: lift(band(N, N if M is None else M, -N, k), np.dtype(dtype)))


@supports("arange")
def _arange(*args: Any, **options: Any) -> Any:
    """A traced bound is read as a Python number, since the length depends on it."""
    args = tuple([x.item() if type(x) is Tracer else x for x in args])
    check_fits("np.arange", _length_of_range(*args, **options))
    values = np.arange(*args, **options)
    if values.dtype.kind not in "iu" or len(values) < 2:
        return _constant(values)
    start, stride = int(values[0]), int(values[1]) - int(values[0])
    x = lift(iota(len(values)) if (start, stride) == (0, 1) else iota(len(values)) * stride + start, values.dtype)
    located_trace().values.known[x._node] = np.broadcast_to(values, values.shape)
    return x


def _length_of_range(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None) -> float:
    """Roughly. NumPy is left to refuse what makes no range."""
    bounds = np.array([0, start, step or 1] if stop is None else [start, stop, step or 1])
    if bounds.dtype.kind not in "iuf":
        return 0
    first, last, stride = map(float, bounds)
    return length if math.isfinite(length := (last - first) / stride) else 0


@supports("linspace")
def _linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if not has_tracer([start, stop]):
        check_fits("np.linspace", operator.index(num) * np.broadcast(start, stop).size)
        values, spacing = np.linspace(start, stop, num, endpoint, retstep=True, dtype=dtype, axis=axis)
        return (_constant(values), spacing) if retstep else _constant(values)
    common = common_dtype(start, stop, 1.0)
    start, stop = np.broadcast_arrays(lift(start, common), lift(stop, common))
    position, gaps = reshaped(iota(num), (num,) + (1,) * start.ndim), num - 1 if endpoint else num
    spacing = (stop - start) / max(gaps, 1)
    values = np.where((position == gaps) & (gaps > 0), stop, lift(position, common) * spacing + start)
    values = np.floor(values) if _dtype(dtype) is not None and np.dtype(dtype).kind in "iu" else values
    values = lift(np.moveaxis(values, 0, axis), _dtype(dtype))
    return (values, spacing) if retstep else values


@supports("logspace")
def _logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    return np.power(lift(base, FLOAT64) if has_tracer(base) else base, _linspace(start, stop, num, endpoint))


@viewing("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> tuple[Any, ...]:
    blanks = [np.broadcast_to(False, np.size(x)) for x in xi]
    shapes = [x.shape for x in np.meshgrid(*blanks, copy=False, sparse=True, indexing=indexing)]
    grids = [np.reshape(as_base(x), shape) for x, shape in zip(xi, shapes, strict=True)]
    grids = grids if sparse else list(np.broadcast_arrays(*grids))
    return tuple(map(copied, grids) if copy else grids)


@viewing("diag")
def _diag(v: Any, k: int = 0) -> Any:
    if (x := as_base(v)).ndim == 2:
        return np.diagonal(x, k)
    if x.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    matrix = step(DiagonalMatrix(), x)
    return np.pad(matrix, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))]) if k else copied(matrix, row_major=True)


def _indices_from(name: str, arr: Any, *args: Any, **options: Any) -> Any:
    check_fits(f"np.{name}", len(arr) if name.startswith("diag") else np.size(arr))
    return getattr(np, name)(blank(arr), *args, **options)


for _name in "diag_indices_from", "tril_indices_from", "triu_indices_from":
    supports(_name)(functools.partial(_indices_from, _name))
supports("diagflat")(lambda v, k=0: _diag(flat(v), k))


@supports("tril")
def _tril(m: Any, k: int = 0) -> Any:
    rows, columns = ((x := lift(m)).shape * 2)[-2:]
    return np.where(band(rows, columns, -rows, k), x, literal(0, x.dtype))


@supports("triu")
def _triu(m: Any, k: int = 0) -> Any:
    rows, columns = ((x := lift(m)).shape * 2)[-2:]
    return np.where(band(rows, columns, k, columns), x, literal(0, x.dtype))
