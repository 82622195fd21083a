"""The functions of `gradwire.numpy` that differ from NumPy's own."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import has_tracer, lift
from gradwire._trace.dispatch.table import HANDLERS, numpy_function
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.recorder.trace import current_trace
from gradwire.numpy import _labelled
from gradwire.numpy._creation import MAKERS

_ALIASES = ["abs", "acos", "asin", "atan", "atan2", "concat", "conj", "mod", "permute_dims", "pow", "true_divide"]


def traced_functions(prefix: str) -> dict[str, Callable[..., Any]]:
    """Those of one module. NumPy does not look for tracers inside lists, or in every argument, so these do."""
    names = [*HANDLERS, *_ALIASES]
    found = {name.removeprefix(prefix): numpy_function(name) for name in names if name.startswith(prefix)}
    return {
        name: Ufunc(function)
        if isinstance(function, np.ufunc)
        else _looking_for_tracers(function, always=not prefix and name in MAKERS)
        for name, function in found.items()
        if "." not in name and function
    }


class Ufunc:
    """One of NumPy's, except that it looks for tracers inside lists too."""

    def __init__(self, original: np.ufunc) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace():
            args = tuple([lift(each) if type(each) in (list, tuple) and has_tracer(each) else each for each in args])
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ufunc, (self._original,)

    def __repr__(self) -> str:
        return repr(self._original)


def mirror_of(module: types.ModuleType, prefix: str) -> Any:
    mirror = types.ModuleType(f"gradwire.{module.__name__}", module.__doc__)
    vars(mirror).update({name: getattr(module, name) for name in module.__all__} | traced_functions(prefix))
    return mirror


class Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, original: Any, join: Callable[..., Any]) -> None:
        self._original, self._join = original, join

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not (current_trace() and has_tracer(parts)) or any(isinstance(part, str) for part in parts):
            return self._original[key]
        parts = tuple([_range_of(part) if isinstance(part, slice) else part for part in parts])
        dtype = np.result_type(*[part if np.isscalar(part) else lift(part) for part in parts])
        return self._join([np.atleast_1d(lift(part, dtype)) for part in parts])


def _range_of(part: slice) -> Any:
    """For `np.r_`, where an imaginary step is a count."""
    step = part.step or 1
    check_fits("np.r_", abs(step) if isinstance(step, complex) else (part.stop - (part.start or 0)) / step)
    return np.r_[part]


def _looking_for_tracers(original: Callable[..., Any], *, always: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if current_trace() and (has_tracer([args, kwargs]) or (always and _is_numeric(original, args, kwargs))):
            kwargs.pop("like", None)
            return _labelled.call(original, args, kwargs)
        return original(*args, **kwargs)

    function.__module__ = f"gradwire.{getattr(original, '__module__', 'numpy')}"  # for pickle to find it
    return function


def _is_numeric(maker: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """An array of strings or objects stays plain."""
    dtypes = [each for each in (*args[1:], kwargs.get("dtype")) if isinstance(each, type | str | np.dtype)]
    contents = args[:1] if maker is np.array else args[1:2] if maker is np.full else ()
    kinds = [np.dtype(each).kind for each in dtypes if each not in ("C", "F", "K", "A")]
    return not set(kinds or [np.asarray(each).dtype.kind for each in contents]) & set("OSUMm")
