"""SciPy's sparse matrices, as data to multiply traced arrays by."""

import copy
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np

from gradwire._trace.arrays.disguise import disguised_as
from gradwire._trace.arrays.tracer import Tracer, common_dtype, has_tracer, lift, step
from gradwire._trace.dispatch.table import new_arrays
from gradwire._trace.recorder.trace import current_trace
from gradwire._trace.user_code.places import invalid_in_numpy, misuse, package_of, untraceable
from gradwire_graph.ops.indexing import Gather, Scatter

_TRANSPOSED = {"csr": "csc", "csc": "csr"}
_EDITS = "setdiag", "resize"
_OPERATORS = "getitem add radd sub rsub truediv pow neg abs gt lt ge le eq ne"


class SciPySparse(Protocol):
    def tocoo(self) -> Any: ...


def is_sparse(value: Any) -> bool:
    module = sys.modules.get("scipy.sparse")  # if it is not imported, nothing can be one
    return module is not None and bool(module.issparse(value))


@dataclasses.dataclass(eq=False, repr=False)
class Sparse:
    """A sparse matrix, as the row, column and value of each element. The three arrays may be held.

    In a loss it multiplies with `@` on either side. Anywhere else it acts as SciPy's own, but is read-only.
    """

    rows: Any
    columns: Any
    values: Any
    shape: tuple[int, int]
    kind: str  # SciPy's "matrix", for which * is a matrix product, or its "array"
    format: str = "csr"

    __array_ufunc__ = None
    __class__ = disguised_as(lambda self: self._scipy_class(self.format), also_for="scipy")

    @classmethod
    def of(cls, matrix: Any, keep: Callable[[Any], Any] = np.asarray) -> "Sparse":
        if isinstance(matrix, Sparse):
            return matrix
        if matrix.ndim != 2:
            raise misuse(f"a sparse array has shape {matrix.shape}; expected a matrix")
        elements = matrix.tocoo()
        kind = "matrix" if sys.modules["scipy.sparse"].isspmatrix(matrix) else "array"
        shape = int(matrix.shape[0]), int(matrix.shape[1])
        return cls(keep(elements.row), keep(elements.col), keep(elements.data), shape, kind, matrix.format)

    @property
    def T(self) -> "Sparse":
        layout = _TRANSPOSED.get(self.format, self.format)
        return Sparse(self.columns, self.rows, self.values, self.shape[::-1], self.kind, layout)

    ndim = 2
    dtype = property(lambda self: self.values.dtype)
    nnz = property(lambda self: len(self.values))

    def transpose(self) -> "Sparse":
        return self.T

    def __matmul__(self, other: Any) -> Any:
        return self.product(other, on_left=True)

    def __rmatmul__(self, other: Any) -> Any:
        return self.product(other, on_left=False)

    def __mul__(self, other: Any) -> Any:
        return self.product(other, on_left=True, by_star=True)

    def __rmul__(self, other: Any) -> Any:
        return self.product(other, on_left=False, by_star=True)

    dot = __matmul__

    def __imul__(self, other: Any) -> Any:
        self._check_not_scaled_in_place(other)
        return self * other

    def __itruediv__(self, other: Any) -> Any:
        self._check_not_scaled_in_place(other)
        return _call_of(self._plain, "__truediv__", other)

    def _check_not_scaled_in_place(self, factor: Any) -> None:
        if not np.ndim(factor) and type(self.values) is not Tracer:
            self._refuse_edit()

    def product(self, other: Any, *, on_left: bool, by_star: bool = False) -> Any:
        if is_sparse(other) or isinstance(other, Sparse):
            other = _plain(other)
        if is_sparse(other) or not (current_trace() and has_tracer([other, self.values])):
            a, b = (self._plain, other) if on_left else (other, self._plain)
            return a * b if by_star else a @ b
        x = lift(other)
        if by_star and not x.ndim:
            return Sparse(self.rows, self.columns, self.values * other, self.shape, self.kind, self.format)
        if by_star and self.kind == "array":
            raise untraceable(
                "a sparse array cannot be multiplied elementwise by a traced one", "use @, or a dense array"
            )
        if x.ndim not in (1, 2) or (x.shape[0] != self.shape[1] if on_left else x.shape[-1] != self.shape[0]):
            shapes = (self.shape, x.shape) if on_left else (x.shape, self.shape)
            raise invalid_in_numpy(f"matmul: shapes {shapes[0]} and {shapes[1]} do not match")
        if not on_left:
            return new_arrays(self.T.product(x.T, on_left=True).T)
        dtype = common_dtype(self.values, x)
        values, x = lift(self.values), lift(x, np.dtype(np.int64) if dtype.kind in "biu" else dtype)
        terms = step(Gather(), x, lift(self.columns)) * lift(values if x.ndim == 1 else values[:, None], x.dtype)
        return new_arrays(lift(step(Scatter(self.shape[0]), terms, lift(self.rows)), dtype))

    def close(self) -> None:
        """Free the arrays, here and on the server."""
        for array in self.rows, self.columns, self.values:
            array.close()
        for name in "_plain", "_in_format":
            vars(self).pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and package_of(sys._getframe(1)) != "scipy":
            raise AttributeError(name)
        if name in _EDITS:
            return self._refuse_edit
        matrix = self._in_format if hasattr(self._in_format, name) else self._plain
        theirs = getattr(matrix, name)
        return functools.partial(_call_of, matrix, name) if callable(theirs) else _read_only(theirs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name not in self.__dataclass_fields__:
            self._refuse_edit()
        vars(self)[name] = value

    def _refuse_edit(self, *_: Any, **__: Any) -> None:
        raise untraceable("a held or traced sparse matrix cannot be edited", "edit its .copy(), or edit it beforehand")

    __setitem__ = _refuse_edit

    def __reduce__(self) -> tuple[Any, ...]:
        return Sparse, (self.rows, self.columns, self.values, self.shape, self.kind, self.format)

    def __repr__(self) -> str:
        return f"<gradwire's stand-in for a {self.format}_{self.kind} {self.dtype}{list(self.shape)} at {id(self):#x}>"

    def _scipy_class(self, layout: str) -> Any:
        return getattr(importlib.import_module("scipy.sparse"), f"{layout}_{self.kind}")

    @functools.cached_property
    def _in_format(self) -> Any:
        """For attributes such as `data` and `indices`, whose meaning depends on the format."""
        if self.format == "coo":
            return self._built("coo")
        return self._plain.asformat(self.format)

    @functools.cached_property
    def _plain(self) -> Any:
        return self._built("csr")

    def _built(self, layout: str) -> Any:
        if type(self.values) is Tracer:
            what = "a sparse matrix with traced values, as under retrace=False, has only T, * by a number, and @"
            raise untraceable(what, "do the rest before the call, or hold the matrix")
        values, rows, columns = map(np.array, (self.values, self.rows, self.columns))
        return self._scipy_class(layout)((values, (rows, columns)), self.shape)


def _plain(value: Any) -> Any:
    return value._plain if isinstance(value, Sparse) else np.asarray(value) if has_tracer(value) else value


def _call_of(matrix: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """One of SciPy's own methods. Some, such as `tocsr`, give the matrix itself, or one with the same elements."""
    plain = [tuple(map(_plain, each)) if type(each) is tuple else _plain(each) for each in args]
    result = getattr(matrix, name)(*plain, **kwargs)
    if not is_sparse(result) or type(getattr(result, "data", None)) is not np.ndarray or matrix.format == "dok":
        return result.copy() if result is matrix else result
    if np.may_share_memory(result.data, matrix.data):
        result = copy.copy(result)
        result.data = _read_only(result.data)
    return result


def _read_only(value: Any) -> Any:
    """An edit would never reach the held arrays, which are what a loss multiplies by."""
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: _call_of(self._plain, name, *others)


for _name in _OPERATORS.split():
    setattr(Sparse, f"__{_name}__", _operator(f"__{_name}__"))
