"""How a module of `gradwire.scipy` stands in for one of SciPy's."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from gradwire._trace.arrays.tracer import has_tracer
from gradwire._trace.dispatch.local_errors import check_finite
from gradwire._trace.dispatch.table import HANDLERS, SEE_THE_LIST, Handler, argument_advice, new_arrays, on_values
from gradwire._trace.recorder.trace import current_trace

_OURS = "linalg", "spatial", "special", "stats"
# These options only choose how SciPy gets its result. A function whose result shows the choice has a parameter for it.
_HINTS = "check_finite", "overwrite_", "driver", "lapack_driver"


def original(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"scipy.{module}".rstrip(".")), name)


def fallback(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which gives what SciPy's has."""

    def attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not module and name in _OURS:
            return importlib.import_module(f"gradwire.scipy.{name}")
        theirs = original(module, name)
        return _on_values(theirs, f"scipy.{module}.{name}") if inspect.isfunction(theirs) else theirs

    return attribute


def _on_values(theirs: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def function(*args: Any, **kwargs: Any) -> Any:
        if not is_traced(args, kwargs):
            return theirs(*args, **kwargs)
        return on_values(theirs, args, kwargs, f"{name} is not supported", SEE_THE_LIST)

    return function


def is_traced(*arguments: Any) -> bool:
    return current_trace() is not None and has_tracer(arguments)


def mirrors(module: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates the traced form of SciPy's function of the same name."""

    def decorate(traced: Callable[..., Any]) -> Callable[..., Any]:
        name, signature = f"scipy.{module}.{traced.__name__}", inspect.signature(traced)
        HANDLERS[name] = Handler(traced, gives_views=False)

        @functools.wraps(traced)
        def function(*args: Any, **kwargs: Any) -> Any:
            if not is_traced(args, kwargs):
                return original(module, traced.__name__)(*args, **kwargs)
            hints = [key for key in kwargs if key.startswith(_HINTS) and key not in signature.parameters]
            options = {key: value for key, value in kwargs.items() if key not in hints}
            if advice := argument_advice(traced, len(args), *options):
                what = f"gradwire.{name} is not supported with these arguments"
                return on_values(original(module, traced.__name__), args, kwargs, what, advice)
            check_finite(module, traced.__name__, args, kwargs)
            return new_arrays(traced(*args, **options))

        return function

    return decorate
