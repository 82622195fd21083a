"""What comes of a traced value and a Series or DataFrame. It follows pandas' rules, or else refuses.

pandas cannot hold a tracer, so the labels are kept beside one. Labels that pandas would have to align are refused.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.disguise import disguised_as
from gradwire._trace.arrays.labels import USE_TO_NUMPY, library_of
from gradwire._trace.arrays.tracer import has_tracer, lift
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.concrete.text import as_text
from gradwire._trace.recorder.trace import Trace
from gradwire._trace.user_code.errstate import not_a_formula
from gradwire._trace.user_code.places import missing_attribute, untraceable
from gradwire._trace.user_code.rejections import watch_call
from gradwire_graph.graph import Node

_REDUCTIONS = "sum", "prod", "mean", "max", "min", "var", "std", "any", "all"
_MOVES = "__getitem__", "transpose", "squeeze", "head", "tail", "take"


class TracedTable(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for a Series or a DataFrame. `_labelled` gives it NumPy's protocols."""

    __pandas_priority__ = 5000  # so that pandas leaves an operator to this

    __array_ufunc__: Any
    __getitem__: Any

    def __init__(self, values: Any, axes: Sequence[Any]) -> None:
        self.values = values
        self.axes = list(axes)

    __class__ = disguised_as(lambda self: getattr(sys.modules["pandas"], "Series" if self.ndim == 1 else "DataFrame"))
    shape = property(lambda self: self.values.shape)
    ndim = property(lambda self: self.values.ndim)
    size = property(lambda self: self.values.size)
    dtype = property(lambda self: self.values.dtype)
    index = property(lambda self: self.axes[0])
    T = property(lambda self: self.transpose())

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self.values.astype(dtype or self.dtype, copy=copy)

    @not_a_formula
    def astype(self, dtype: Any) -> Any:
        return TracedTable(self.values.astype(dtype), self.axes)

    def copy(self) -> Any:
        return self.astype(self.dtype)

    def abs(self) -> Any:
        return abs(self)

    def round(self, decimals: int = 0, out: None = None) -> Any:
        return TracedTable(self.values.round(decimals), self.axes)

    def clip(self, lower: Any = None, upper: Any = None, out: None = None) -> Any:
        """A bound that is NaN clips nothing."""
        clipped = self
        for limit, bound in (lower, np.maximum), (upper, np.minimum):
            if limit is not None:
                clipped = elementwise(functools.partial(_bounded, bound), clipped, limit)
        return clipped

    def dot(self, other: Any) -> Any:
        return self @ other

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Any:
        return iter(self.values if self.ndim == 1 else self.axes[1])

    def __bool__(self) -> bool:
        return bool(self._blank())

    def __repr__(self) -> str:
        return as_text(self.values, lambda values: repr(_table(values, self.axes)))

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise untraceable("a traced Series or DataFrame cannot become a plain array", USE_TO_NUMPY)

    def __setitem__(self, *_: Any) -> None:
        raise untraceable("a traced Series or DataFrame cannot be edited", USE_TO_NUMPY)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self.axes[-1]:
            return self[name]
        watch_call(sys._getframe(1))
        raise missing_attribute(type(self._blank()), name, USE_TO_NUMPY)

    def _traced_in(self, trace: Trace) -> Node:
        return trace.visible(self.values._node)

    def _blank(self) -> Any:
        return _table(np.broadcast_to(np.zeros((), self.dtype), self.shape), self.axes)

    def _in_place(self, name: str, other: Any) -> Any:
        result = getattr(self, f"__{name}__")(other)
        if name == "matmul" or result.ndim != self.ndim:
            return result
        self.values = result.values
        return self

    def _reduced(self, name: str, *args: Any, **options: Any) -> Any:
        """pandas itself checks the arguments, and says whether an axis is left."""
        model = getattr(self._blank(), name)(*args, **options)
        options = dict(zip(("axis", "skipna"), args, strict=False)) | options
        axis, skipna = options.pop("axis", 0), options.pop("skipna", True)
        ddof = {"ddof": options.pop("ddof", 1)} if name in ("var", "std") else {}
        if len(args) > 2 or any(value is not None for value in options.values()):
            raise untraceable(f"{name} of a traced table is not supported with these arguments", USE_TO_NUMPY)
        x, kept = self.values, int(axis not in (1, "columns"))
        if skipna and name in ("any", "all"):
            x = np.where(np.isnan(x), name == "all", x)
        function = getattr(np, f"nan{name}" if skipna and name not in ("any", "all") else name)
        return TracedTable(function(x, 1 - kept, **ddof), model.axes) if library_of(model) else function(x, **ddof)

    def _moved(self, name: str, *args: Any, **options: Any) -> Any:
        """pandas moves the elements' numbers, and so shows where each goes."""
        numbers = _table(np.arange(self.size).reshape(self.shape), self.axes)
        moved = getattr(numbers, name)(*map(_known, args), **options)
        if not library_of(moved):
            return self.values.ravel()[moved]
        if (places := moved.to_numpy()).dtype.kind != "i":  # a mask over a DataFrame leaves NaN in its gaps
            return TracedTable(np.where(np.isnan(places), math.nan, self.values), self.axes)
        return TracedTable(self.values.ravel()[places], moved.axes)


for _names, _method in (_REDUCTIONS, TracedTable._reduced), (_MOVES, TracedTable._moved):
    for _name in _names:
        setattr(TracedTable, _name, functools.partialmethod(_method, _name))
for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor":
    setattr(TracedTable, f"__i{_name}__", functools.partialmethod(TracedTable._in_place, _name))


def unlabelled(operand: Any) -> Any:
    if type(operand) is TracedTable:
        return operand.values
    if library_of(operand) != "pandas":
        return operand
    dtypes = operand.dtypes if operand.ndim == 2 else [operand.dtype]
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes) and operand.isna().any(axis=None):
        raise untraceable("pandas' NA has rules of its own", "use to_numpy(float, na_value=np.nan)")
    if (values := operand.to_numpy()).dtype.kind == "O":
        raise untraceable("this table's columns have no common type of number", "use to_numpy(float)")
    return lift(values)


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    tables = sorted([each for each in operands if library_of(each)], key=lambda table: -table.ndim)
    axes = tables[0].axes
    for table in tables[1:]:
        _check_aligned(axes[-table.ndim :], table.axes)

    def labelled(result: Any) -> Any:
        if result.shape != tables[0].shape:
            raise ValueError(f"a result of shape {result.shape} does not fit labels of shape {tables[0].shape}")
        return TracedTable(result, axes)

    result = function(*map(unlabelled, operands))
    return tuple(map(labelled, result)) if isinstance(result, tuple) else labelled(result)


def product(a: Any, b: Any) -> Any:
    result = unlabelled(a) @ unlabelled(b)
    if library_of(a) and library_of(b):
        _check_aligned(a.axes[-1:], b.axes[:1])
    if not any(library_of(x) and x.ndim == 2 for x in (a, b)):
        return result
    a_axes, b_axes = (
        x.axes if library_of(x) else [*map(sys.modules["pandas"].RangeIndex, np.shape(x))] for x in (a, b)
    )
    return TracedTable(result, a_axes[:-1] + b_axes[1:])


def _check_aligned(axes: Sequence[Any], others: Sequence[Any]) -> None:
    if not all(axis.equals(other) for axis, other in zip(axes, others, strict=True)):
        raise untraceable("these operands have different labels, which pandas would align", USE_TO_NUMPY)


def _bounded(bound: np.ufunc, x: Any, limit: Any) -> Any:
    is_number = not has_tracer(limit) and not np.isnan(limit).any()
    return bound(x, limit) if is_number else np.where(np.isnan(limit), x, bound(x, limit))


def _known(key: Any) -> Any:
    if type(key) is TracedTable:
        return _table(concrete(key.values), key.axes)
    return concrete(key) if has_tracer(key) else key


def _table(values: Any, axes: Sequence[Any]) -> Any:
    pandas = sys.modules["pandas"]
    return (pandas.Series if len(axes) == 1 else pandas.DataFrame)(values, *axes, copy=False)
