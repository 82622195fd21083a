"""The table of the functions that tracers take part in, and what happens to a call of one."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift
from gradwire._trace.arrays.views import storage_of
from gradwire._trace.concrete.conversions import MAKE_IT_TRACED, carries_gradient, exported
from gradwire._trace.dispatch.trapped_calls import trapped
from gradwire._trace.user_code.errstate import may_raise
from gradwire._trace.user_code.places import UnknownValueError, forget, misuse, untraceable

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Handler(NamedTuple):
    function: Callable[..., Any]
    gives_views: bool  # if not, what it returns is made a new array, so that it may return an argument


# By their names under `numpy`, or by their full names under `scipy`.
HANDLERS: dict[str, Handler] = {}
_BY_FUNCTION: dict[Any, Handler] = {}

# Where most functions give a scalar, these give an array of no dimensions, which += changes in place.
_GIVE_ARRAYS = {"array", "copy", "tensordot", "where", "zeros", "ones", "empty", "full"}
_GIVE_ARRAYS |= {"zeros_like", "ones_like", "empty_like", "full_like"}
SEE_THE_LIST = "docs/functions.md lists the functions that are"
_ADVICE = {
    "apply_along_axis": "use gradwire.vmap",
    "as_strided": "use sliding_window_view",
    "histogram": "its counts have no derivative, so to fit them, add up a smooth kernel for each value",
    "piecewise": "use np.select or np.where",
    "place": "write x[mask] = values",
    "polyfit": "use np.linalg.lstsq with np.vander",
    **dict.fromkeys(
        ["jv", "yv", "yn", "iv", "ive", "kv", "kve", "kn"], "only the Bessel functions of orders 0 and 1 are"
    ),
}


def supports(*names: str, views: bool = False) -> Callable[[_Function], _Function]:
    """Makes a function the handler of those with these names. An older NumPy may lack some."""

    def register(function: _Function) -> _Function:
        for name in names:
            HANDLERS[name] = Handler(function, views)
            if original := numpy_function(name):
                _BY_FUNCTION[original] = HANDLERS[name]
        return function

    return register


def numpy_function(name: str) -> Any:
    try:
        return operator.attrgetter(name)(np)
    except AttributeError:
        return None


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    handler = _BY_FUNCTION.get(function) or HANDLERS.get(full_name(function))
    if handler is None:
        advice = _ADVICE.get(function.__name__, SEE_THE_LIST)
        return on_values(function, args, kwargs, f"{full_name(function)} is not supported", advice)
    if may_raise():
        handler = handler._replace(function=trapped(function, handler.function))
    if len(args) == 1 and type(args[0]) is Tracer and args[0]._undecided:
        args = [args[0]._undecided.argument_for(function, args[0])]
    options = {key: value for key, value in kwargs.items() if key not in ("out", "device")} if kwargs else kwargs
    out = kwargs.get("out")
    if kwargs and isinstance(function, np.ufunc) and function.signature is None:
        return _elementwise(function, handler, args, out, **options)
    if mismatch := argument_advice(handler.function, len(args), *options):
        if len(given := _without_defaults(function, kwargs)) < len(kwargs):
            return dispatch(function, args, given)
        if args and (name := _name_of_argument(function, len(args) - 1)):  # as for an `out` that is given by position
            return dispatch(function, args[:-1], {name: args[-1], **kwargs})
        what = f"{full_name(function)} is not supported with these arguments"
        return on_values(function, args, kwargs, what, mismatch)
    result = handler.function(*args, **options)
    if out is not None:
        return stored_in(out, result)
    return result if handler.gives_views else new_arrays(result, function.__name__ in _GIVE_ARRAYS)


def on_values(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], what: str, advice: str) -> Any:
    """With no gradient to lose, a function that cannot be traced runs on the arrays' values."""
    if carries_gradient([args, kwargs]) or has_tracer(kwargs.get("out")) or function is np.place:
        raise untraceable(what, advice)
    try:
        return function(*_plain(args), **_plain(dict(kwargs)))
    except UnknownValueError as error:
        forget(error)
        raise untraceable(what, advice) from None


def new_arrays(result: Any, array: bool = False) -> Any:
    if type(result) is Tracer and not result._undecided:
        new = Tracer(result._node, array=array)
        new._owned, new._row_major = True, result._row_major and result._view is None and result._owned
        return new
    if isinstance(result, tuple | list) and has_tracer(result):
        parts = [*map(new_arrays, result)]
        return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
    return result


def stored_in(out: Any, result: Any) -> Any:
    """For `out=`, which NumPy may have put in a tuple."""
    if isinstance(result, tuple):
        return tuple(map(stored_in, out, result))
    x, value = writable(out[0] if isinstance(out, tuple) else out), lift(result)
    if not np.can_cast(value.dtype, x.dtype, "same_kind"):
        raise misuse(f"a result of dtype {value.dtype} cannot be stored in place in an array of {x.dtype}")
    assign(x, value)
    return x


def writable(x: Any) -> Tracer:
    if not isinstance(x, Tracer):
        if hasattr(x, "_traced_in"):
            return lift(x)  # type: ignore[no-any-return]
        raise untraceable("a traced value cannot be stored in a plain array", MAKE_IT_TRACED)
    if not x._array:
        raise misuse("a scalar cannot be edited in place")
    return x


def assign(x: Tracer, value: Any) -> None:
    """Replaces all of x's elements, as `x[...] = value` does."""
    value = lift(value, x.dtype)
    extra = value.ndim - x.ndim
    if extra > 0 and value.shape[:extra] == (1,) * extra:
        value = value[(0,) * extra]
    node = lift(np.broadcast_to(value, x.shape))._node
    if x.size:
        storage_of(x).write(x, node)


def full_name(function: Any) -> str:
    name: str = function.__name__
    modules = {"np": np, "np.linalg": np.linalg, "np.fft": np.fft, "scipy.special": sys.modules.get("scipy.special")}
    return next(
        (f"{prefix}.{name}" for prefix, module in modules.items() if getattr(module, name, None) is function), name
    )


def _elementwise(
    ufunc: np.ufunc,
    handler: Handler,
    args: Sequence[Any],
    out: Any,
    where: Any = True,
    dtype: Any = None,
    **others: Any,
) -> Any:
    """The options that every ufunc has."""
    harmless = {"order", "subok", "casting"} if others.get("casting") == "same_kind" else {"order", "subok"}
    if unknown := set(others) - harmless:
        raise untraceable(f"{full_name(ufunc)} is not supported with these arguments", f"leave out {min(unknown)!r}")
    if dtype is not None and np.dtype(dtype) != bool:
        args = [lift(each, np.dtype(dtype)) for each in args]
    if where is not True:
        if out is None:
            raise untraceable("where= leaves the other elements undefined", "give out= too")
        # An element that is left out may be one at which the function has no derivative.
        args = [np.where(lift(where), each, lift(1, each.dtype)) if type(each) is Tracer else each for each in args]
        return stored_in(out, np.where(lift(where), handler.function(*args), out[0]))
    return new_arrays(handler.function(*args)) if out is None else stored_in(out, handler.function(*args))


@functools.lru_cache(maxsize=1024)
def argument_advice(handler: Callable[..., Any], positional: int, *keywords: str) -> str | None:
    """What is wrong with such arguments for the handler, if anything is."""
    signature = inspect.signature(handler)
    try:
        signature.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        unknown = [name for name in keywords if name not in signature.parameters and not takes_any]
        return f"leave out {unknown[0]!r}" if unknown else str(error)
    return None


def _without_defaults(function: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """NumPy's functions pass their defaults on to each other, as `row_stack` does to `vstack`."""
    try:
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    except ValueError:
        return kwargs

    def is_default(name: str, value: Any) -> bool:
        default = defaults.get(name, inspect.Parameter.empty)
        return value is default or (type(value) is type(default) is str and value == default)

    return {name: value for name, value in kwargs.items() if not is_default(name, value)}


def _name_of_argument(function: Any, position: int) -> str | None:
    """None unless it is an option that may be given by position or by name."""
    try:
        parameter = list(inspect.signature(function).parameters.values())[position]
    except (ValueError, IndexError):
        return None
    is_option = parameter.kind == parameter.POSITIONAL_OR_KEYWORD and parameter.default is not parameter.empty
    return parameter.name if is_option else None


def _plain(value: Any) -> Any:
    if not has_tracer(value):
        return value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else exported(lift(value))
