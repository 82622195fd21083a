"""The methods and attributes of a traced array, and the protocols by which NumPy and Python reach it."""

import functools
import importlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradwire._trace.arrays.disguise import ArrayMethod
from gradwire._trace.arrays.tracer import Tracer, lift, located_trace
from gradwire._trace.concrete.conversions import concrete, to_array, to_plain
from gradwire._trace.concrete.text import as_text
from gradwire._trace.dispatch.table import assign, dispatch, full_name, new_arrays, on_values, stored_in, writable
from gradwire.numpy import _editing, _indexing, _labelled, _reductions
from gradwire.numpy._arithmetic import astype
from gradwire.numpy._creation import copied, in_order
from gradwire.numpy._operators import by_shortcut
from gradwire.numpy._shapes import blank, reshaped

# Each is NumPy's function of the same name, with the array as its first argument.
_FUNCTIONS = (
    "all any argmax argmin argpartition argsort choose clip cumprod cumsum diagonal dot max mean min nonzero prod put "
    "ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


class Methods:
    """These are copied to `Tracer`, which cannot import the functions that they call."""

    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(np.real, lambda self, value: assign(writable(self).real, value))
    imag = property(np.imag, lambda self, value: assign(writable(self).imag, value))
    flat = property(lambda self: _Flat(self), lambda self, value: _Flat(self).__setitem__(slice(None), value))
    device = "cpu"
    __pandas_priority__ = 4500  # so that pandas leaves an operator to the tracer

    __getitem__, __setitem__ = _indexing.getitem, _editing.setitem
    __array__ = to_array

    def astype(self: Any, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Any:
        return in_order(astype(self, dtype, copy=copy), None if copy else order)

    def reshape(self: Any, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self: Any, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self: Any, order: Any = "C") -> Any:
        return copied(np.reshape(self, -1, order=order))

    def copy(self: Any, order: str = "C") -> Any:
        return copied(self, order == "C") if self._array else self

    def __copy__(self: Any, *_: Any) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def conjugate(self: Any) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def compress(self: Any, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def fill(self: Any, value: Any) -> None:
        assign(writable(self), value)

    def sort(self: Any, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
        assign(writable(self), np.sort(self, axis))

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        self.sort(axis)

    def item(self: Any, *args: Any) -> Any:
        return to_plain(self).item(*args)

    def tolist(self: Any) -> Any:
        return to_plain(self).tolist()

    def tobytes(self: Any, order: Any = "C") -> bytes:
        return to_plain(self).tobytes(order)

    def to_device(self: Any, device: Any, stream: Any = None) -> Any:
        return self

    def __repr__(self: Any) -> str:
        return as_text(self, repr)

    def __str__(self: Any) -> str:
        return as_text(self, str)

    def __format__(self: Any, spec: str) -> str:
        return as_text(self, lambda values: format(values, spec))

    @ArrayMethod
    def __iter__(self: Any) -> Iterator[Any]:
        """The elements of a vector whose integers are known are plain, so that as indices they cost nothing."""
        length, known = len(self), located_trace().values.known
        for index in range(length):
            values = known.get(self._node) if self.ndim == 1 and self.dtype.kind in "iu" else None
            yield self[index] if values is None else values[index]

    def __hash__(self: Any) -> int:
        """A scalar, such as a label, may be the key of a dict."""
        if self._array:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.item())

    def __contains__(self: Any, value: Any) -> bool:
        return bool(np.any(self == value))

    def __bool__(self: Any) -> bool:
        bool(blank(self))  # NumPy refuses any but one element
        return bool(concrete(self != 0))

    def __int__(self: Any) -> int:
        return int(concrete(self))

    __trunc__ = __int__

    def __index__(self: Any) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(concrete(self))

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self: Any, digits: int | None = None) -> Any:
        return int(np.rint(self)) if digits is None else np.round(self, digits)

    def __float__(self: Any) -> float:
        float(blank(self).real)  # NumPy refuses any but one element
        return float(to_plain(self))

    def __complex__(self: Any) -> complex:
        return complex(to_plain(self))

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return importlib.import_module("gradwire.numpy")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _labelled.call(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            result = by_shortcut(ufunc, self) if len(args) == 1 and not kwargs else None
            return _labelled.call(ufunc, args, kwargs) if result is None else result
        if method == "at":
            return _editing.at(ufunc, *args)
        if method == "outer":
            a, b = map(lift, args)
            return ufunc(reshaped(a, a.shape + (1,) * b.ndim), b, **kwargs)
        if method not in ("reduce", "accumulate"):
            return on_values(
                getattr(ufunc, method), args, kwargs, f"{full_name(ufunc)}.{method} is not supported", "use np.add.at"
            )
        out = kwargs.pop("out", None)
        result = getattr(_reductions, f"ufunc_{method}")(ufunc, *args, **kwargs)
        return new_arrays(result) if out is None else stored_in(out, result)


class _Flat:
    """`x.flat`. Reading from it copies, and writing to it edits x."""

    def __init__(self, x: Tracer) -> None:
        self._view = _editing.flat_view(x)

    def __getitem__(self, index: Any) -> Any:
        return new_arrays(self._view[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._view[index] = np.resize(lift(value), np.shape(self._view[index])) if np.ndim(value) else value

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[Any]:
        yield from self._view


def _method(function: Any) -> Any:
    return functools.wraps(function)(lambda self, *args, **kwargs: dispatch(function, (self, *args), kwargs))


for _name, _member in vars(Methods).items():
    if _name not in ("__module__", "__dict__", "__weakref__", "__doc__"):
        setattr(Tracer, _name, _member)
for _name in _FUNCTIONS.split():
    setattr(Tracer, _name, _method(getattr(np, _name)))
