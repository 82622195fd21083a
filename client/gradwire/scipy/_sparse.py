"""SciPy's sparse matrices, as data to multiply traced arrays by."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np

from gradwire._trace.dispatch import new_arrays
from gradwire._trace.places import invalid_in_numpy, misuse, untraceable
from gradwire._trace.trace import current_trace
from gradwire._trace.tracer import Tracer, common_dtype, has_tracer, lift, step
from gradwire_graph.ops.indexing import Gather, Scatter


class SciPySparse(Protocol):
    def tocoo(self) -> Any: ...


def is_sparse(value: Any) -> bool:
    module = sys.modules.get("scipy.sparse")  # if it is not imported, nothing can be one
    return module is not None and bool(module.issparse(value))


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """A sparse matrix, as the row, column and value of each element. The three arrays may be held.

    In a loss it multiplies with `@` on either side. Anywhere else it acts as SciPy's own.
    """

    rows: Any
    columns: Any
    values: Any
    shape: tuple[int, int]
    kind: str  # SciPy's "matrix", for which * is a matrix product, or its "array"

    __array_ufunc__ = None

    @classmethod
    def of(cls, matrix: Any, keep: Callable[[Any], Any] = np.asarray) -> "Sparse":
        if isinstance(matrix, Sparse):
            return matrix
        if matrix.ndim != 2:
            raise misuse(f"a sparse array has shape {matrix.shape}; expected a matrix")
        elements = matrix.tocoo()
        kind = "matrix" if sys.modules["scipy.sparse"].isspmatrix(matrix) else "array"
        return cls(keep(elements.row), keep(elements.col), keep(elements.data), tuple(map(int, matrix.shape)), kind)  # type: ignore[arg-type]

    @property
    def T(self) -> "Sparse":
        return Sparse(self.columns, self.rows, self.values, self.shape[::-1], self.kind)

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

    def product(self, other: Any, *, on_left: bool, by_star: bool = False) -> Any:
        if is_sparse(other) or isinstance(other, Sparse):
            other = _plain(other)
        if is_sparse(other) or not (current_trace() and has_tracer([other, self.values])):
            a, b = (self._plain, other) if on_left else (other, self._plain)
            return a * b if by_star else a @ b
        x = lift(other)
        if by_star and not x.ndim:
            return dataclasses.replace(self, values=self.values * other)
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
        vars(self).pop("_plain", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _by_scipy(name).__get__(self) if callable(theirs := getattr(self._plain, name)) else theirs

    @functools.cached_property
    def _plain(self) -> Any:
        if type(self.values) is Tracer:
            what = "a sparse matrix with traced values, as under retrace=False, has only T, * by a number, and @"
            raise untraceable(what, "do the rest before the call, or hold the matrix")
        values, rows, columns = map(np.asarray, (self.values, self.rows, self.columns))
        build = getattr(importlib.import_module("scipy.sparse"), f"csr_{self.kind}")
        return build((values, (rows, columns)), self.shape)


def _plain(value: Any) -> Any:
    return value._plain if isinstance(value, Sparse) else np.asarray(value) if has_tracer(value) else value


def _by_scipy(name: str) -> Callable[..., Any]:
    def method(self: Sparse, *args: Any, **kwargs: Any) -> Any:
        plain = [tuple(map(_plain, each)) if type(each) is tuple else _plain(each) for each in args]
        return getattr(self._plain, name)(*plain, **kwargs)

    return method


for _name in "getitem", "add", "radd", "sub", "rsub", "truediv", "pow", "neg", "abs", "gt", "lt":
    setattr(Sparse, f"__{_name}__", _by_scipy(f"__{_name}__"))
